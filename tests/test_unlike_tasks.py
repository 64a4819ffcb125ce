"""Tasks with different observation and action spaces, in one run."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

import mtsac
from helpers import assert_earns_its_score, learner_of, one_round, toy
from mtsac.config.settling import settle
from mtsac.engine.tracing import FlatUpdate
from mtsac.records.scores import Outcome, Plan, summarise
from mtsac.service.pacing import Balance

TASKS = [
    toy("plain", goal=-0.5, lean=0),
    toy("wide", "Wide", shape=[3, 3], dtype="uint8", lean=0),
    toy("nested", "Nested"),
]
SAC = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.4}
SAC |= {"sac.discount": 0.0, "sac.initial_temperature": 0.02, "sac.batch_size": 96, "network.hidden": [32, 32]}
SAC |= {"train.compile": False}
A3C = {"algorithm": "a3c", "a3c.discount": 0.0, "a3c.learning_rate": 3e-3, "train.final_learning_rate": 0.0}


def nested(side):
    return {"side": side, "rest": (1.0, [1, 2])}


@pytest.mark.parametrize(("settings", "steps"), [(SAC, 2000), (A3C, 6000)], ids=["sac", "a3c"])
def test_one_policy_learns_them_all_and_takes_and_gives_each_tasks_own_shapes(lab, settings, steps):
    lab.inline(settings | {"tasks": TASKS, "train.total_steps": steps, "eval.every_steps": 10**6}).finish()
    assert_earns_its_score(lab.final)
    policy, picture = mtsac.load_policy(lab.final), np.ones((3, 3), np.uint8)
    actions = policy.batch(["plain", "wide", "nested", "nested"])([np.ones(2), picture, nested(1), nested(2)])
    for action, best in zip(actions, ([-0.5], [0.5, -0.5, -0.5], [-0.5], [0.5]), strict=True):
        assert action.tolist() == pytest.approx(best, abs=0.3)

    envs = gymnasium.make_vec("toys:Nested-v0", 2, "sync")
    assert envs.step(policy.batch(["nested"] * 2)(envs.reset(seed=0)[0]))[1].min() > 0.6
    lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--strict").finish()


def test_padded_action_dimensions_take_no_part_in_the_update(tmp_path):
    learner = learner_of({"tasks": TASKS[:2], "sac.actor_every": 1})
    before, engine, named = one_round(learner), learner.engine, learner.assembly.actor.named
    named(engine.state["actor.weights"])["head.task_bias"][0, [1, 2, 4, 5]] += 3  # the plain task's unused outputs
    state, report = one_round(learner, lambda inputs: inputs["steps"][0, :, 1:3].fill_(-0.9))
    torch.testing.assert_close(report, before[1])
    for name in ("critics.optimizer.mean", "temperature.optimizer.mean"):
        torch.testing.assert_close(state[name], before[0][name])
    gradient = named(state["actor.optimizer.mean"])["head.task_bias"]
    assert (gradient != 0).tolist() == [[1, 0, 0, 1, 0, 0], [1] * 6]

    # The entropy's gap to a target of -1, over each task's own dimensions and its half of the rows.
    gap = (report.by_task["entropy"] * torch.tensor([1, 3]) + 1) / 2
    learner.tensors()
    assert engine.inputs["target_entropy"].tolist() == [-1, -3]
    torch.testing.assert_close(state["temperature.optimizer.mean"], 0.1 * gap)
    update = FlatUpdate(engine.update, engine.state, engine.inputs, low_precision=False)
    recording = update.record()  # which has to hold the mask of the padded actions, as a constant
    with engine.update.dummy_inputs():
        played = update.state_in(recording.play(update.example))
        torch.testing.assert_close(played, engine.update(engine.state, engine.inputs)[0])


@pytest.mark.libraries
def test_suites_mix_and_an_onnx_file_pads_to_the_widest(lab):
    tasks = ["reach-v3", {"gym": "Pendulum-v1"}, TASKS[1]]
    short = {"train.total_steps": 200, "train.episode_steps": 20, "eval.max_steps": 5, "train.warmup_steps": 120}
    assert "general defaults apply" in lab.inline(short | {"tasks": tasks}).finish().output
    lab.call("mtsac.export", lab.run, "policy.onnx").finish()
    policy, session = (
        mtsac.load_policy(lab.run),
        onnxruntime.InferenceSession((lab.folder / "policy.onnx").read_bytes()),
    )
    observations = [np.linspace(0, 1, 39), np.float32([1, 0, 2]), np.arange(9, dtype=np.uint8).reshape(3, 3)]
    padded = np.float32([np.pad(row.ravel(), (0, 39 - row.size)) for row in observations])
    (found,) = session.run(["action"], {"observation": padded, "task": np.arange(3)})
    for row, action in zip(found, policy.batch(policy.tasks)(observations), strict=True):
        np.testing.assert_allclose(row, np.pad(action, (0, 4 - len(action))), atol=1e-4)


@pytest.mark.parametrize(
    ("kinds", "settings", "expected"),
    [
        (["Reach"], {}, (1, "mean", 0.3)),
        (["Reach"], {"sac.twin_value": "min"}, (1, "min", 0.3)),
        (["Reach"], {"sac.hindsight": 0}, (1, "mean", 0.3)),
        (["Reach", "Target"], {}, (2, "min", 0)),
    ],
)
def test_a_run_whose_tasks_all_learn_in_hindsight_has_its_own_defaults(kinds, settings, expected):
    sac = settle(mtsac.load_config({"tasks": [toy(kind, kind) for kind in kinds]} | settings))[0].sac
    assert (sac.n_step, sac.twin_value, sac.target_entropy) == expected


@pytest.mark.parametrize(
    ("limits", "settings", "discount"),
    [
        ([20], {}, 0.95),
        ([200], {}, 0.975),
        ([200, 1000], {}, 0.995),
        ([5000], {}, 0.995),
        ([1000], {"policy.action_repeat": 4}, 0.98),
        ([200, None], {}, 0.99),
        ([1000], {"sac.discount": 0.99}, 0.99),
    ],
)
def test_the_default_discount_follows_the_longest_time_limit(limits, settings, discount):
    tasks = [toy(f"up to {limit}", max_episode_steps=limit) for limit in limits]
    assert settle(mtsac.load_config({"tasks": tasks} | settings))[0].sac.discount == discount


def test_success_can_be_read_at_the_last_step_alone(lab):
    last = {"success_at": "last"}
    tasks = [toy("any", "Flash"), toy("too early", "Flash") | last, toy("at the end", "Flash", length=3) | last]
    lab.inline({"tasks": tasks, "train.total_steps": 60}).finish()
    assert [task["success"] for task in lab.evaluations()[-1]["tasks"].values()] == [1, 0, 1]


def test_with_ranges_the_best_is_chosen_by_normalised_scores_and_failing_tasks_get_more_steps():
    def score(version, small, large, success):
        outcomes = {"small": (small, None), "large": (large, None), "flagged": (0.0, success)}
        episodes = {name: [Outcome(0, 1, *outcome)] for name, outcome in outcomes.items()}
        return summarise(version, "", 0, 0.0, episodes, {"small": (-1, 1), "large": (0, 1000)})

    even, lopsided, plan = score(0, 1.0, 500, False), score(1, -1.0, 400, True), Plan(1, 0, 1, False)
    assert (even.normalised, lopsided.normalised) == pytest.approx((1.5 / 3, 1.4 / 3))
    assert (even.success, even.mean_return, even.rank(plan) > lopsided.rank(plan)) == (0, 167, True)

    balance = Balance(3, by_success=True, ranges={0: (0, 10), 1: (0, 10)})
    balance.record([], [Outcome(task, 1, total, None) for task, total in enumerate((30.0, 2.5, 9.0))])
    assert balance.weights() == [0.25, 1.0, 1.25]


def test_a_report_of_tasks_with_ranges_is_in_normalised_scores(lab):
    tasks = [toy("steady", "Steady", terminal=False) | {"return_range": [0, 40]}, toy("flagged", "Flash")]
    lab.inline({"tasks": tasks, "train.total_steps": 200}).finish()
    assert "selected normalised 1 0.625" in " ".join(lab.call("mtsac.report", lab.run).finish().output.split())
