"""An episode gives the same replay rows whatever its source, and its observations are matched by name."""

import json
import shutil

import gymnasium
import numpy as np
import pytest

import mtsac
import scripted
from collectors.client import CollectorClient
from forking import fork_trainer
from helpers import learner_of, toy, toy_config
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.store.checkpoint import read_checkpoint

ID = "scripted:Scripted-v0"
OBSERVATION = {"count": {"shape": [1]}, "camera": {"shape": [8, 8, 3], "dtype": "uint8"}}
LOOP = {"external": {"observation": OBSERVATION, "action": {"shape": [1], "low": 0, "high": 4}, "max_steps": 7}}
BATCH = {"vector": "gymnasium:make_vec", "kwargs": {"id": ID, "num_envs": 1}}
NO_WORKERS = {"workers.collectors": 0, "workers.evaluators": 0}
SETTINGS = {
    "network.family": "scripted:Constant", "network.critic_family": "mlp", "policy.action_repeat": 3,
    "train.total_steps": 7, "train.warmup_steps": 0, "train.compile": False, "sac.discount": 0.5, "sac.n_step": 2,
    "eval.episodes": 0,
}  # fmt: skip
# The count and the pixel, the action from -1 to 1, the reward, the discount, the next count and pixel, and "expert".
# The first action is the mean of 1, 4 and 1. Rewards are means over three steps, and the time-out is bootstrapped.
ROWS = [
    [0, 0, 0.0, 2 + 0.5 * 5, 0.25, 6, 60, True],
    [3, 30, -0.5, 5 + 0.5 * 7 / 3, 0.25, 7, 70, False],
    [6, 60, -0.5, 7 / 3, 0.5, 7, 70, False],
]


# A saved state leaves out the rows of an external task, since its stored episodes can give them again.
SAVE_ALL_ROWS = """
from mtsac.replay.buffer import Replay
usual = Replay.state
Replay.state = lambda replay, *_, **__: usual(replay)
"""


def first_rows(run):
    with np.load(max(run.glob("resume/state-*"))) as state:
        ring = {name.removeprefix("replay.0."): state[name] for name in state if name.startswith("replay.0.")}
    seen = np.hstack([np.vstack([ring[name], ring[f"last_{name}"]])[:, :1] for name in ("numbers", "pixels")])
    rows = seen[: len(ring["steps"])], ring["steps"], seen[ring["ahead"]], ring["demonstration"][:, None]
    return np.hstack(rows)[:3]


def play_in_a_loop(lab, run):
    trainer = fork_trainer(lab, SETTINGS | NO_WORKERS | {"tasks": [{"name": "a"} | LOOP]}, run, SAVE_ALL_ROWS)
    with CollectorClient(run, trust_imports=True) as client:
        for episode in client.episodes():
            observation, _ = (env := scripted.Scripted()).reset()
            for _ in range(scripted.STEPS):
                observation, reward, _, _, info = env.step(episode.act(observation))
                if info["intervene_action"] is not None:
                    episode.correct(info["intervene_action"])
                episode.reward(reward)
            episode.end(observation)
    trainer.finish()


def write_a_file(path):
    steps, count = np.arange(scripted.STEPS), np.arange(scripted.STEPS + 1)
    observations = {"observations/count": count[:, None], "observations/camera": np.ones((8, 8, 8, 3), np.uint8)}
    observations["observations/camera"] *= (10 * count).astype(np.uint8)[:, None, None, None]
    helped = steps == scripted.HELPED_STEP
    actions = np.where(helped, scripted.CORRECTION, scripted.ACTION)
    np.savez(path, **observations, actions=actions, rewards=steps + 1, expert=helped)


@pytest.mark.parametrize("source", ["collector", "batch", "loop", "hardware", "file", "earlier run"])
def test_every_source_gives_the_same_rows(lab, source):
    task, given = {"name": "a", "gym": ID}, {"train.offline_updates": 0, "train.total_steps": 1}
    if source == "collector":
        lab.inline(SETTINGS | {"tasks": [task], "workers.chunk_episodes": 1}).finish()
    elif source == "batch":
        lab.inline(SETTINGS | {"tasks": [{"name": "a"} | BATCH]}).finish()
    elif source == "loop":
        play_in_a_loop(lab, lab.run)
    elif source == "hardware":
        fork_trainer(lab, SETTINGS | NO_WORKERS | {"tasks": [task | {"instances": 1}]}, preamble=SAVE_ALL_ROWS).finish()
    else:
        path = lab.folder / ("episode.npz" if source == "file" else "earlier")
        write_a_file(path) if source == "file" else play_in_a_loop(lab, path)
        lab.inline(SETTINGS | given | {"tasks": [task], "demonstrations": [str(path)]}).finish()
    np.testing.assert_allclose(first_rows(lab.run), ROWS, atol=0.03)  # which is the policy's noise


@pytest.mark.parametrize("n_step", [1, 3])
def test_an_experts_rows_outlast_any_number_of_later_ones_and_keep_their_next_observations(n_step):
    settings = {"tasks": [toy("a")], "sac.replay_size": 40, "sac.n_step": n_step}
    replay, rng, experts = learner_of(settings).replay, np.random.default_rng(0), set()
    for episode in range(200):
        steps = int(rng.integers(1, 9))
        features = np.float32([[episode, step] for step in range(steps + 1)])
        expert = rng.random(steps) < 0.03
        experts |= {(episode, step) for step in np.flatnonzero(expert)[: max(20 - len(experts), 0)]}
        actions, rewards = np.zeros((steps, 1), "f"), np.full(steps, steps, "f") * (np.arange(steps) == steps - 1)
        replay.add(Trajectories.join([Trajectory(0, features, actions, rewards, False, demonstrated=expert)]))
        if episode == 100:  # as when hindsight is given up
            replay.forget(0, only_relabelled=True)
        if episode % 37 == 0:  # as at a resume
            saved, replay = replay.state(), learner_of(settings).replay
            replay.restore(saved)
        ring = replay.rings[0].state()
        seen = np.vstack([ring["numbers"], ring["last_numbers"]])
        now, later, discounts = ring["numbers"], seen[ring["ahead"]], ring["steps"][:, -1]
        assert (later[:, 0] == now[:, 0]).all()
        assert discounts == pytest.approx(replay._settings.discount ** (later[:, 1] - now[:, 1]))
        assert experts | {(episode, step) for step in range(steps)} <= set(map(tuple, now.tolist()))
    assert len(experts) == 20  # half of the ring


REORDERED = {"sac.actor_learning_rate": 5e-3, "sac.critic_learning_rate": 5e-3, "train.updates_per_step": 0.6}
REORDERED |= {"train.total_steps": 1000, "train.compile": False, "eval.every_steps": 10**6, "eval.episodes": 10}
TURNED = {"keys": ["goal", "hand"]}
SEEN = {"goal": [0.4], "hand": [-0.3]}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = toy_config(REORDERED | {"tasks": [{"name": "a", "gym": "scripted:Reordered-v0"}]})
    result = mtsac.run(config, tmp_path_factory.mktemp("trained"), inline=True)
    assert mtsac.load_policy(result.run_dir, trust_imports=True).episode("a")(SEEN) > 0.4
    return result


@pytest.mark.parametrize(
    "entry",
    [
        {"gym": "scripted:Reordered-v0", "kwargs": TURNED},
        {"vector": "gymnasium:make_vec", "kwargs": {"id": "scripted:Reordered-v0", "num_envs": 5} | TURNED},
        {"gym": "scripted:Reordered-v0", "kwargs": TURNED, "instances": 1},
    ],
    ids=["gym", "batch", "hardware"],
)
def test_a_run_that_starts_from_a_policy_matches_its_observation_keys_by_name(lab, trained, entry):
    settings = REORDERED | {"tasks": [{"name": "a"} | entry], "train.total_steps": 2}
    if "instances" in entry:
        lab.train(settings | NO_WORKERS, "--init-from", trained.run_dir).finish()
    else:
        lab.inline(settings, "--init-from", trained.run_dir).finish()
    assert lab.evaluations()[0]["return"] == pytest.approx(trained.best.mean_return, rel=1e-4)


def test_keys_with_other_names_are_refused(lab, trained):
    task = {"name": "a", "gym": "scripted:Reordered-v0", "kwargs": {"keys": ["tool", "goal"]}}
    output = lab.inline(REORDERED | {"tasks": [task]}, "--init-from", trained.run_dir).finish(2).output
    assert "Keys are matched by name" in output


@pytest.mark.parametrize("knows_the_order", [True, False], ids=["format 4", "format 3"])
def test_a_task_that_reorders_its_keys_resumes_and_is_scored_as_before(lab, trained, monkeypatch, knows_the_order):
    shutil.copytree(trained.run_dir, lab.run)
    if not knows_the_order:
        record = json.loads((lab.run / "run.json").read_text())
        del record["config"]["tasks"][0]["observation_keys"]
        (lab.run / "run.json").write_text(json.dumps(record))
    monkeypatch.setattr(scripted.Reordered, "keys", ("goal", "hand"))
    assert list(gymnasium.make("Reordered-v0").observation_space) == ["goal", "hand"]
    assert lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--json").json()[
        "repeats_record"
    ]
    lab.inline(
        REORDERED | {"tasks": [{"name": "a", "gym": "scripted:Reordered-v0"}], "train.total_steps": 1002}
    ).finish()
    assert read_checkpoint(lab.final).evaluation.mean_return == pytest.approx(trained.best.mean_return, abs=0.05)
