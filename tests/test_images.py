"""Images, and observation keys that the policy does not see, in a user's own tasks."""

import minari
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import mtsac
from collectors.client import CollectorClient
from helpers import TESTS, assert_earns_its_score, fresh_snapshot, learner_of, one_round, toy, toy_config, train
from mtsac.acting.onnx import as_onnx
from mtsac.acting.policy import Policy
from mtsac.agents.learner import policy_spec
from mtsac.config.settling import settle
from mtsac.datasets.demonstrations import Demonstrations
from mtsac.errors import InputError
from mtsac.networks.encoder import Convolutions
from mtsac.spaces.images import ImageFormat
from mtsac.store.checkpoint import read_checkpoint
from toys import Spot

SPOT = {"tasks": [toy("spot", "Spot")], "policy.sees": ["camera", "noise"], "network.hidden": [32]}
SPOT |= {"train.compile": False}
QUICK = {"sac.discount": 0, "train.updates_per_step": 0.5, "train.total_steps": 1000, "sac.initial_temperature": 0.02}


def miss(policy, task="spot", **kwargs):
    """Return the mean distance from the square. A policy that does not see the square gets 0.35 at best."""
    env, act = Spot(**kwargs), policy.episode(task)
    return np.mean([abs(act(env.reset(seed=seed)[0])[0] - env.sign * env.place) for seed in range(50)])


def untrained(settings):
    """Return a new policy whose outputs are large enough to show which inputs reach it."""
    policy = Policy(fresh_snapshot(toy_config(settings), seed=1))
    policy.tensors["actor.head.task_weight"] *= 50
    return policy


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    tasks = [toy("spot", "Spot"), toy("mirror", "Spot", sign=-1)]
    settings = QUICK | {"tasks": tasks, "policy.sees": ["place"], "sac.actor_learning_rate": 5e-3}
    settings |= {"sac.critic_learning_rate": 5e-3, "train.compile": False, "eval.every_steps": 10**9}
    config = toy_config(settings | {"train.total_steps": 700})
    return mtsac.run(config, tmp_path_factory.mktemp("teacher"), inline=True).final_file


@pytest.mark.parametrize(
    ("shape", "seen"),
    [
        ((64, 64, 3), (64, 64, 3)),
        ((3, 64, 48), (64, 48, 3)),
        ((4, 84, 84), (84, 84, 4)),
        ((2, 40, 40, 3), (40, 40, 6)),
        ((2, 3, 40, 40), (40, 40, 6)),
        ((128, 128), (64, 64, 1)),
        ((480, 640, 3), (68, 91, 3)),
        ((7, 7, 3), (7, 7, 3)),
    ],
)
def test_any_layout_is_seen_with_its_channels_last_and_no_larger_than_the_limit(shape, seen):
    image_format = ImageFormat.of(shape, 96)
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    frames = image.reshape(image_format.frames, *image.shape[-3:]) if image.ndim > 2 else image[None, ..., None]
    whole = np.concatenate(list(np.moveaxis(frames, 1, -1) if image_format.channels_first else frames), axis=-1)
    found, side = image_format.seen(image).reshape(seen), image_format.factor
    assert image_format.shape == seen
    np.testing.assert_array_equal(found[2, 3], whole[2 * side : 3 * side, 3 * side : 4 * side].mean((0, 1)).round())
    np.testing.assert_array_equal(image_format.seen(torch.from_numpy(image).float()).reshape(seen), found)
    encoder = Convolutions(0, 8, 1, {"": (seen[2], *seen[:2])})
    assert encoder({"": torch.rand(5, seen[2], *seen[:2])}, None).shape == (5, 8)


def test_the_encoder_is_strided_convolutions_and_shifts_only_in_training():
    encoder, images = Convolutions(0, 8, 1, {"": (3, 64, 64)}).eval(), torch.rand(4, 3, 64, 64)
    x, (*convolutions, last) = images - 0.5, encoder.towers[0].layers
    for layer, side in zip(convolutions, (4, 2, 2), strict=True):
        kernel = layer.weight.view(len(layer.bias), side, side, -1).permute(0, 3, 1, 2)
        x = torch.conv2d(x, kernel, layer.bias, side).relu()
    expected = torch.layer_norm(last(x.permute(0, 2, 3, 1).flatten(1)), (8,)).tanh()
    torch.testing.assert_close(encoder({"": images}, None), expected, atol=1e-4, rtol=0)
    assert len(encoder.train()({"": images[:1].expand(30, -1, -1, -1)}, None).unique(dim=0)) > 10


@pytest.mark.parametrize("sees", [["camera", "noise"], ["noise"]])
def test_what_the_policy_does_not_see_cannot_reach_it(sees):
    policy, env = untrained(SPOT | {"policy.sees": sees, "sac.critics_see": ["camera", "place"]}), Spot()
    first, other = env.reset(seed=0)[0], env.reset(seed=1)[0]
    action, seen = policy.episode("spot")(first), {name: first[name] for name in sees}
    for observation in (seen, other | seen, other | {"place": np.float32([np.nan])} | seen):
        assert policy.episode("spot")(observation) == action
        row = policy.spec.features()(other | observation)  # a collector's row, which has all keys
        assert policy.to_env(0, policy.decide(row[None], [0])[0]) == action
    assert all(policy.episode("spot")(first | {name: other[name]}) != action for name in sees)


@pytest.mark.parametrize(("critics_see", "moved"), [(None, "critics"), (["place"], "actor")])
def test_the_critics_train_the_encoder_if_they_see_its_images_and_otherwise_the_actor(monkeypatch, critics_see, moved):
    for stepped in ("actor", "critics"):
        learner = learner_of(SPOT | {"sac.critics_see": critics_see})
        loss = getattr(learner.assembly.objective, f"{stepped.rstrip('s')}_loss")
        monkeypatch.setattr(mtsac.SAC, "round", lambda _, nets, rows, step=(stepped, loss): nets.step(*step, rows))
        state, _ = one_round(learner)
        assert torch.equal(state["encoder.weights"], learner.engine.state["encoder.weights"]) == (stepped != moved)
        monkeypatch.undo()


@pytest.mark.parametrize(
    ("kwargs", "settings"),
    [
        ({"alone": True, "channels_first": True}, {"policy.sees": None}),
        ({}, {"sac.critics_see": ["place"], "sac.gradient_rule": "pcgrad"}),
        (
            {},
            {"network.encoder": "own_parts:ByName", "sac.actor_learning_rate": 5e-3, "sac.critic_learning_rate": 5e-3},
        ),
    ],
)
def test_sac_learns_from_pixels_and_rewards_alone(tmp_path, kwargs, settings):
    kwargs = kwargs | {"size": 16}
    settings = settings | {"tasks": [toy("spot", "Spot", **kwargs)], "train.total_steps": 700}
    policy, learner = train(tmp_path, SPOT | QUICK | settings)
    assert miss(policy, **kwargs) < 0.15
    saved = learner.replay.rings[0].state()
    assert saved["pixels"].nbytes + saved["last_pixels"].nbytes == 770 * 16 * 16 * 3  # ten steps have 11 frames


def test_a_student_learns_from_its_teachers_labels_resumes_without_it_and_goes_on_by_rl(lab, teacher):
    (copy := lab.folder / "teacher.safetensors").write_bytes(teacher.read_bytes())
    mirror = {"sign": -1, "size": 16}
    student = SPOT | {"tasks": [toy("mirror", "Spot", **mirror)], "train.teacher": str(copy), "train.warmup_steps": 0}
    lab.inline(student | {"train.total_steps": 300, "train.updates_per_step": 0.5}).finish()
    copy.unlink()
    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=400").finish()
    assert miss(mtsac.load_policy(lab.final), "mirror", **mirror) < 0.15
    assert_earns_its_score(lab.best)
    (given,) = read_checkpoint(lab.best).origin.given
    assert (given.kind, given.digest) == ("teacher", mtsac.load_policy(teacher).digest)
    assert lab.latest("estimation_loss") < 0.1
    further = student | QUICK | {"train.teacher": None, "sac.critics_see": ["place"], "train.total_steps": 600}
    further |= {"train.actor_freeze_updates": 200, "sac.critic_learning_rate": 1e-2}
    lab.inline(further, "--init-from", lab.run, run=lab.folder / "rl").finish()
    assert miss(mtsac.load_policy(lab.folder / "rl/final.safetensors"), "mirror", **mirror) < 0.15
    assert f"given    a teacher of 700 steps ({given.digest[:12]})" in lab.call("mtsac.inspect_checkpoint", "rl").output


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"policy.sees": ["camra"]}, "'policy.sees' names 'camra'.*Did you mean 'camera'"),
        (
            {"sac.critics_see": ["state"], "train.teacher": None},
            "'sac.critics_see' names 'state'.* camera, noise, place",
        ),
        ({"tasks": [toy("spot", "Spot"), toy("mirror", "Spot", size=48)]}, "Images of one name must be alike"),
        ({"tasks": [toy("other", "Spot")]}, "cannot be this run's teacher: it has no task 'other'"),
        ({"tasks": [toy("spot", "Spot", alone=True)], "policy.sees": None}, r"it sees 'place' \[1\], and task 'spot'"),
        ({"policy.action_repeat": 2}, "it has 'policy.action_repeat: 1'"),
        ({"train.teacher": "nowhere"}, "no such checkpoint or run"),
        ({"train.teacher": None, "algorithm": "imitation"}, "needs 'train.teacher' or 'demonstrations'"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, teacher, settings, complaint):
    with pytest.raises(InputError, match=complaint):
        mtsac.run(toy_config(SPOT | {"train.teacher": str(teacher)} | settings), tmp_path / "run", inline=True)
    assert not list(tmp_path.glob("run/*"))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda seen: {"noise": seen["noise"]}, "key 'camera': it is missing"),
        (lambda seen: seen | {"camera": seen["camera"] / 255}, "key 'camera': an image is whole numbers"),
        (lambda seen: seen | {"camera": seen["camera"].T}, r"shape \(32, 32, 3\), not \(3, 32, 32\)"),
    ],
)
def test_a_wrong_image_is_refused_in_deployment(change, complaint):
    with pytest.raises(ValueError, match=complaint):
        untrained(SPOT).episode("spot")(change(Spot().reset()[0]))


@pytest.mark.libraries
def test_batches_and_onnx_take_large_frames_as_they_are_and_only_the_keys_that_are_seen():
    kwargs = {"size": 200, "channels_first": True}
    policy = untrained(SPOT | {"tasks": [toy("spot", "Spot", **kwargs)]})
    observations = SyncVectorEnv([lambda: Spot(**kwargs)] * 4).reset(seed=0)[0]
    del observations["place"]
    each = [{name: rows[row] for name, rows in observations.items()} for row in range(4)]
    expected = np.array([policy.episode("spot")(observation) for observation in each])
    assert policy.images("spot", each[0])["camera"].shape == (66, 66, 3)
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(policy.batch(["spot"] * 4)(observations), expected, atol=1e-5)
    inputs = {f"observation/{name}": rows for name, rows in observations.items()} | {"task": np.zeros(4, np.int64)}
    np.testing.assert_allclose(onnxruntime.InferenceSession(as_onnx(policy)).run(None, inputs)[0], expected, atol=1e-5)


@pytest.mark.parametrize("algorithm", ["sac", "td3", "a3c"])
@pytest.mark.parametrize("family", ["multihead", "own_parts:ByName"])
def test_each_algorithm_takes_images_and_an_own_network_gets_them_by_name(tmp_path, algorithm, family):
    settings = SPOT | {"algorithm": algorithm, "network.family": family, "train.total_steps": 200}
    settings = {key: value for key, value in settings.items() if family == "multihead" or "hidden" not in key}
    result = mtsac.run(toy_config(settings), tmp_path, inline=True)
    assert_earns_its_score(result.best_file)
    model = mtsac.load_policy(result.best_file, trust_imports=True).model
    assert hasattr(model, "encoder") or model.actor.parts == {"noise": (2,), "camera": (3, 32, 32)}


def test_the_default_replay_fits_the_machine(tmp_path, monkeypatch):
    monkeypatch.setattr("mtsac.agents.learner.usable_memory", lambda: 4 * 10**7)
    settings = {"tasks": [toy("spot", "Spot")], "train.total_steps": 20, "eval.episodes": 0}
    config = read_checkpoint(mtsac.run(mtsac.load_config(settings), tmp_path, inline=True).final_file).config
    assert 0.9e7 < config.sac.replay_size * 32 * 32 * 3 < 1e7


@pytest.mark.libraries
def test_recorded_images_stay_images_and_teach_a_policy_that_only_imitates(lab, teacher):
    lab.call("collectors.record", "--checkpoint", teacher, "--trust-imports", "--episodes=20", "--out=demos").finish()
    (episode, *_) = minari.MinariDataset(lab.folder / "demos/spot/mtsac-v0/data")
    assert (episode.observations["camera"].shape, episode.observations["camera"].dtype) == ((11, 32, 32, 3), np.uint8)
    settings = {"algorithm": "imitation", "demonstrations": [str(lab.folder / "demos")], "train.offline_updates": 150}
    assert miss(train(lab.folder, SPOT | settings | {"train.total_steps": 1, "train.warmup_steps": 0})[0]) < 0.15


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.libraries
def test_lerobots_videos_and_pictures_are_read_frame_for_frame(lab, version):
    keys = {"wrist": {"shape": [3, 64, 64], "dtype": "uint8"}, "top": {"shape": [64, 64, 3], "dtype": "uint8"}}
    external = {"observation": keys | {"state": {"shape": [2]}}, "action": {"shape": [1], "low": -1, "high": 1}}
    settings = {"tasks": [{"name": "toy", "external": external | {"max_steps": 9}}]}
    config = mtsac.load_config(settings | {"demonstrations": [str(TESTS / f"data/datasets/lerobot-{version}")]})
    config, spaces, rules, traits = settle(config)
    chunks = Demonstrations(config, policy_spec(config, spaces), traits, rules).chunks
    assert len(chunks) == 3
    for real, _ in chunks:
        shade = real.numbers @ [60, 10]  # as the frames were made, from the episode and the step
        assert np.abs(real.pixels - shade[:, None]).max() <= 3


def test_a_loop_of_ones_own_sends_images_and_acts_on_them(lab):
    keys = {"camera": {"shape": [32, 32, 3], "dtype": "uint8"}, "noise": {"shape": [2]}, "place": {"shape": [1]}}
    external = {"observation": keys, "action": {"shape": [1], "low": -1, "high": 1}, "max_steps": 10}
    settings = SPOT | {"tasks": [{"name": "spot", "external": external}], "workers.collectors": 0}
    settings |= {"workers.evaluators": 0, "algorithm": "imitation", "train.total_steps": 20, "train.warmup_steps": 0}
    trainer, env = lab.train(settings | {"train.updates_per_step": 2, "train.spare_updates_per_step": 0}), Spot()
    with CollectorClient(lab.run) as client:
        for episode in client.episodes(demonstrations=15):
            observation, _ = env.reset()
            for _ in range(10):
                action = episode.act(observation)
                observation, reward, *_ = env.step(
                    action if episode.version is not None else episode.correct([env.place])
                )
                episode.reward(reward)
            episode.end(observation)
    trainer.finish()
    assert miss(mtsac.load_policy(lab.final)) < 0.15
    assert lab.evaluations()[-1]["return"] > 8.5
