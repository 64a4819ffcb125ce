"""Meta-World's cameras, and renderers side by side."""

import sys
from contextlib import closing
from unittest import mock

import imageio_ffmpeg
import numpy as np
import onnxruntime

import mtsac
from collectors.evaluator import play_all
from helpers import fresh_snapshot, write_toy_checkpoint
from mtsac.acting.onnx import as_onnx
from mtsac.acting.policy import Policy
from mtsac.envs.metaworld.cameras import Stage
from mtsac.envs.pool import EnvPool
from mtsac.records.scores import Plan, Start

SEEING = {"tasks": ["reach-v3", "drawer-open-v3"], "metaworld.cameras": ["front", "gripperPOV"]}
ACTION = np.float32([0.5, 1, -0.5, 1])


def test_cameras_leave_the_task_as_it_is_and_show_each_environment_its_own_scene():
    blind, seeing = EnvPool(mtsac.load_config({"tasks": SEEING["tasks"]})), EnvPool(mtsac.load_config(SEEING))
    starts = [(0, Start(0, 0)), (1, Start(0, 0)), (0, Start(0, 1))]

    def played(pool, chosen):
        envs = [pool.take(task) for task, _ in chosen]
        first = [env.reset(start) for env, (_, start) in zip(envs, chosen, strict=True)]
        return np.array([first, *([env.step(ACTION, 4).observation for env in envs] for _ in range(3))])

    together = played(seeing, starts)
    np.testing.assert_array_equal(together[..., :39], played(blind, starts))
    np.testing.assert_array_equal(together, np.concatenate([played(seeing, [start]) for start in starts], axis=1))
    assert len(np.unique(together[..., 43:].reshape(12, -1), axis=0)) == 12


def test_the_stock_look_is_what_meta_world_draws(lab):
    script = """
import numpy as np, mtsac
from mtsac.envs.metaworld import lean
cameras = {"cameras": ["corner2"], "look": "stock", "image_size": 48, "goals": "fixed"}
for task in ("reach-v3", "drawer-open-v3"):
    ours = mtsac.make_task({"tasks": [task], "metaworld": cameras}, task)
    stock = lean.build(task, False, render_mode="rgb_array", camera_name="corner2", width=48, height=48)
    lean.reset_to(stock, lean.goals((task,), task, 0, True)[0]), ours.reset(), stock.render()
    for _ in range(2):  # The two draw alternately, so each has to find its own OpenGL context.
        stock.step(action := np.float32([1, 1, 0, 0]))
        assert np.abs(ours.step(action)[0]["corner2"] - stock.render().astype(int)).mean() < 0.05, task
"""
    lab.start(sys.executable, "-c", script, MUJOCO_GL="egl").finish()


def test_gymnasiums_mujoco_tasks_keep_their_own_frames_side_by_side(lab):
    script = """
import numpy as np, mtsac
from mtsac.records.scores import Start
from mtsac.envs.pool import EnvPool
drawn = {"kwargs": {"render_mode": "rgb_array", "width": 32, "height": 32}}
drawn["wrappers"] = [{"class": "gymnasium.wrappers:AddRenderObservation"}]
pool = EnvPool(mtsac.load_config({"tasks": [{"gym": name} | drawn for name in ("Hopper-v5", "Reacher-v5")]}))
alone = (first := pool.take(0)).reset(Start(0, 0))
pool.take(1).reset(Start(0, 0))
assert alone.std() > 10 and np.array_equal(first.reset(Start(0, 0)), alone)
"""
    lab.start(sys.executable, "-c", script, MUJOCO_GL="egl").finish()


def test_a_score_renders_only_at_decisions():
    config = mtsac.load_config(SEEING)
    with (
        closing(EnvPool(config)) as pool,
        mock.patch.object(Stage, "frames", autospec=True, side_effect=Stage.frames) as drawn,
    ):
        (outcome,), _ = play_all(pool, Policy(fresh_snapshot(config)), Plan(1, 0, 18, True), 0, [0], lambda: None)
    assert (outcome.steps, drawn.call_count) == (18, 5)


def test_the_policy_sees_cameras_and_hand_alone_in_python_and_in_onnx():
    policy, env = Policy(fresh_snapshot(mtsac.load_config(SEEING))), mtsac.make_task(SEEING, "reach-v3")
    policy.tensors["actor.head.task_weight"] *= 50
    first, act = env.reset(seed=0)[0], policy.episode("reach-v3")
    assert env.observation_space.contains(first)
    del first["state"]
    for _ in range(4):
        act(first)
        later = env.step(ACTION)[0]
    inputs = {f"observation/{name}": later[name][None] for name in first} | {"previous/hand": first["hand"][None]}
    inputs = {name: array if array.dtype == np.uint8 else np.float32(array) for name, array in inputs.items()}
    (found,) = onnxruntime.InferenceSession(as_onnx(policy)).run(None, inputs | {"task": np.zeros(1, np.int64)})
    np.testing.assert_allclose(found[0], act(later), atol=1e-4)


def test_a_state_policy_teaches_a_camera_policy_whose_clip_shows_what_it_sees(lab):
    teacher = write_toy_checkpoint(lab.folder / "teacher", mtsac.load_config({"tasks": SEEING["tasks"][::-1]}))
    settings = {"train.teacher": str(teacher), "train.total_steps": 320, "eval.episodes": 1, "eval.max_steps": 8}
    settings |= {"eval.final_scores": False, "train.compile": False, "sac.batch_size": 8, "sac.replay_size": 200}
    result = mtsac.run(mtsac.load_config(SEEING | settings), lab.run, inline=True)
    with np.load(max(lab.run.glob("resume/state-*"))) as state:
        label, numbers = state["replay.0.steps"][:, 4:8], state["replay.0.numbers"]
    np.testing.assert_allclose(label, mtsac.load_policy(teacher).decide(numbers[:, 8:], [1] * len(label)), atol=1e-6)
    filming = "--video=clips", "--size=128x128", "--task=reach-v3"
    output = lab.python("collectors.evaluate", "--checkpoint", result.best_file, *filming).finish().output
    assert "seeing front, gripperPOV, hand (64 px, the plain look), given a teacher" in output
    facts, frame, *_ = imageio_ffmpeg.read_frames(str(lab.folder / "clips/reach-v3.mp4"))
    assert facts["size"] == (192, 128)
    env = mtsac.make_task(SEEING | {"metaworld.goals": "fixed"}, "reach-v3")
    in_clip = np.frombuffer(frame, np.uint8).reshape(128, 192, 3)[64:, 128:]
    assert np.abs(in_clip - env.reset()[0]["gripperPOV"].astype(int)).mean() < 8


def test_a_machine_that_cannot_render_is_told_so_at_once(lab):
    trainer = lab.train(SEEING, PYOPENGL_PLATFORM="glx")
    assert "apt install libegl1" in trainer.finish(2).output
    assert not lab.run.exists() or not list(lab.run.iterdir())
