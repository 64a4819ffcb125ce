"""A task's `collect` key: held-out tasks, sequences of phases, and tasks that join a run on a resume."""

import csv

import numpy as np
import onnxruntime
import pytest

import mtsac
from helpers import assert_earns_its_score, contents, learner_of, toy, toy_config, toy_settings, write_toy_checkpoint
from mtsac.acting.policy import Policy
from mtsac.records.experience import Trajectories, Trajectory
from mtsac.records.snapshot import take_snapshot
from mtsac.service.pacing import Balance, TaskPhases
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.logs import write_rows
from mtsac.store.run_folder import RunFolder
from simulation import simulate

LEFT = toy("left", goal=-0.5, flag="success")
RIGHT = toy("right", goal=0.5, flag="success")
QUICK = {"train.updates_per_step": 0.2, "train.total_steps": 2000}
SEEN = np.float32([1, 1])


def state_of(run):
    with np.load(max(run.glob("resume/state-*"))) as state:
        return dict(state)


def test_a_held_out_task_is_scored_apart_by_its_stand_in_and_never_trained(lab):
    far = toy("far", goal=-0.9, flag="success") | {"collect": False, "as": "right"}
    output = lab.inline(QUICK | {"tasks": [RIGHT, far], "train.stop_at": 1.0}).finish().output
    best = read_checkpoint(lab.best).evaluation
    assert (best.success, list(best.tasks)) == (1.0, ["right"])
    assert (best.held_out["far"].success, best.held_out["far"].head) == (0.0, "right")
    assert "has reached 'train.stop_at'" in output
    assert "0.0% on far as right" in output
    assert lab.latest("tasks")["far"]["steps"] == 0
    policy = mtsac.load_policy(lab.best)
    assert policy.episode("far")(SEEN) == policy.episode("right")(SEEN)
    for chosen in ((), ("--task", "far")):
        scored = lab.call("collectors.evaluate", "--checkpoint", lab.best, "--trust-imports", "--strict", *chosen)
        assert "far (not trained; as right)" in scored.finish().output
    lab.call("mtsac.export", lab.best, lab.folder / "policy.onnx").finish()
    session = onnxruntime.InferenceSession(lab.folder / "policy.onnx")
    (action,) = session.run(None, {"observation": SEEN[None], "task": np.array([1])})
    assert action[0] == pytest.approx(policy.episode("right")(SEEN), abs=1e-5)
    lab.call("mtsac.report", lab.run).finish()
    assert "far (not trained; as right)" in (lab.run / "report/report.html").read_text()
    with (lab.run / "report/summary.csv").open() as file:
        assert float(next(csv.DictReader(file))["mean"]) == 1.0


def test_a_held_out_tasks_episodes_are_never_taken_for_demonstrations_of_another(lab):
    file = write_toy_checkpoint(lab.folder / "policy")
    data = lab.folder / "data"
    options = "--episodes", 1, "--task", "right", "--trust-imports"
    lab.call("collectors.record", "--checkpoint", file, "--out", data, *options).finish()
    settings = {"tasks": [LEFT, RIGHT | {"collect": False, "as": "left"}], "demonstrations": [str(data)]}
    assert "holds episodes of right, which is none of left" in lab.inline(settings).finish(2).output


def test_init_from_keeps_the_head_of_a_listed_task_and_names_those_that_it_drops(lab):
    parent = lab.folder / "parent"
    new = toy("new", goal=0.0)
    lab.inline(QUICK | {"tasks": [LEFT, RIGHT]}, run=parent).finish()
    borrowed = toy("twin", goal=-0.5) | {"collect": False, "as": "left"}
    for name, kept in (("left", LEFT | {"collect": False}), ("twin", borrowed)):
        settings = {"tasks": [new, kept], "train.total_steps": 200}
        output = lab.inline(settings, "--init-from", parent, run=lab.folder / name).finish().output
        assert "drops the heads of right." in output
        first = RunFolder(lab.folder / name).read_evaluations()[0].held_out[name]
        assert (first.head, first.mean_return) == (
            "left",
            pytest.approx(read_checkpoint(parent).evaluation.tasks["left"].mean_return, rel=1e-4),
        )
    asked = lab.call("collectors.evaluate", "--checkpoint", lab.folder / "left", "--trust-imports", "--task", "right")
    assert "score it there" in asked.finish(2).output
    unknown = lab.inline({"tasks": [LEFT, new | {"collect": False}]}, "--init-from", parent).finish(2)
    assert "has no head 'new'" in unknown.output


def test_tasks_are_collected_in_their_phases_only_and_the_report_has_what_was_forgotten(lab):
    tasks = [LEFT | {"collect": [0, 705]}, RIGHT | {"collect": [705, 1500]}]
    simulate(lab, {"tasks": tasks, "workers.collectors": 2})
    assert {name: task["steps"] for name, task in lab.latest("tasks").items()} == {"left": 705, "right": 795}
    assert all(not row["tasks"]["right"]["steps"] for row in lab.metrics() if row["env_steps"] <= 705)
    scores = {row["env_steps"]: row["tasks"]["left"]["success"] for row in lab.evaluations()}
    assert "forgetting" in lab.call("mtsac.report", lab.run).finish().output
    with (lab.run / "report/sequences.csv").open() as sheet:
        left, right, mean = csv.DictReader(sheet)
    assert (float(left["after_turn"]), float(left["final"])) == (scores[705], scores[1500])
    assert (float(right["forgetting"]), float(mean["forgetting"])) == (0, (scores[705] - scores[1500]) / 2)
    assert float(mean["final"]) == lab.evaluations()[-1]["success"]

    added = LEFT | {"name": "added", "collect": [1500, 1600]}
    lab.inline({"tasks": [*tasks, added], "train.total_steps": 1600}).finish()
    lab.call("mtsac.report", lab.run).finish()
    with (lab.run / "report/sequences.csv").open() as sheet:
        assert float(next(csv.DictReader(sheet))["after_turn"]) == scores[705]


def test_after_its_phase_the_actor_is_held_to_what_it_did_then_whatever_the_critics_say():
    learner = learner_of({"tasks": [LEFT | {"collect": [0, 9]}, RIGHT], "sac.critic_learning_rate": 0.01})
    rng = np.random.default_rng(0)
    features = np.ones((501, 2), "f")
    actions = rng.uniform(-1, 1, (500, 1)).astype("f")
    learner.replay.add(
        Trajectories.join([Trajectory(task, features, actions, actions[:, 0], False) for task in (0, 1)])
    )

    def decisions():
        return Policy(take_snapshot(0, learner.assembly.spec, learner.tensors())).decide(features[:2], [0, 1])[:, 0]

    before = decisions()
    learner.retain([True, False])
    learner.schedule([1, 1], 0.0)
    for _ in range(400):
        learner.learn(2)
    held, free = decisions() - before
    assert abs(held) < 0.15 < 0.4 < free
    again = learner_of({"tasks": [LEFT, RIGHT]})
    again.restore(learner.state())
    assert (again.replay.tensors["steps"][0, :500, 0].numpy() == actions[:, 0]).all()


def test_forgetting_is_the_score_after_a_phase_less_the_last(lab):
    tasks = [toy("a", "Steady", terminal=True) | {"collect": [0, 100]}, toy("b") | {"collect": [100, 200]}]
    lab.inline({"tasks": tasks, "train.total_steps": 200}).finish()
    rows = lab.evaluations()
    rows[0]["tasks"]["a"]["return"] = 13.0
    write_rows(lab.run / "evaluations.jsonl", rows)
    lab.call("mtsac.report", lab.run).finish()
    with (lab.run / "report/sequences.csv").open() as sheet:
        assert [float(row["forgetting"]) for row in csv.DictReader(sheet)] == [3.0, 0.0, 1.5]


def test_each_phase_has_the_whole_schedule_and_earlier_tasks_a_third_of_a_batch():
    ends = [0, 100], [100, 500], [500, 1500]
    phases = TaskPhases(toy_config({"tasks": [toy(str(phase)) | {"collect": phase} for phase in ends]}))
    assert [phases.progress(steps) for steps in (50, 100, 400, 750, 1500)] == [0.5, 0.0, 0.75, 0.25, 1.0]
    assert [phases.batch_shares(steps, [1, 1, 2]) for steps in (0, 100, 500)] == [[1, 0, 0], [0.5, 1, 0], [0.5, 0.5, 2]]


def test_a_task_whose_phase_begins_is_owed_nothing_for_the_time_before():
    balance = Balance(2, by_success=False)
    assert balance.draw(50, among=[0]) == (0,) * 50
    assert sorted(balance.draw(10, among=[0, 1])) == [0] * 5 + [1] * 5


@pytest.mark.parametrize(
    "more", [{}, {"sac.sampler": "prioritized", "sac.gradient_rule": "famo"}, {"algorithm": "a3c"}]
)
def test_a_task_joins_on_a_resume_with_all_else_kept_and_no_earlier_score_competes(lab, more):
    lab.inline(more | {"tasks": [LEFT], "train.total_steps": 600}).finish()
    before = state_of(lab.run)
    old = mtsac.load_policy(lab.final)
    updates = lab.latest("updates")
    assert "spent its budget" in lab.inline(more | {"tasks": [LEFT, RIGHT], "train.total_steps": 600}).finish(2).output
    lab.inline(more | {"tasks": [LEFT, RIGHT], "train.total_steps": 1000, "eval.keep_top": 9}).finish()
    assert all(list(row["tasks"]) == ["left", "right"] for row in lab.evaluations())
    assert read_checkpoint(lab.run / "earlier/other-tasks/best.safetensors").config.task_names == ("left",)
    first = mtsac.load_policy(lab.run / f"top/version-{lab.evaluations()[0]['version']}.safetensors")
    assert first.episode("left")(SEEN) == old.episode("left")(SEEN)
    assert lab.latest("updates") > updates
    assert 150 < lab.latest("tasks")["right"]["steps"] < 250
    if "replay.0.steps" in before:
        assert (state_of(lab.run)["replay.0.steps"][:600] == before["replay.0.steps"]).all()
    assert_earns_its_score(lab.best)


def test_a_sequence_grows_by_a_phase_on_a_resume(lab):
    first = LEFT | {"collect": [0, 300]}
    second = RIGHT | {"collect": [300, 500]}
    settings = {key: value for key, value in toy_settings().items() if key != "train.total_steps"}
    for tasks in ([first], [first, second]):
        mtsac.run(mtsac.load_config(settings | {"tasks": tasks}), lab.run, inline=True)
    assert {name: task["steps"] for name, task in lab.latest("tasks").items()} == {"left": 300, "right": 200}


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        ([LEFT, toy("wide", shape=[5])], "cannot take these tasks"),
        ([RIGHT, LEFT], "new ones may follow the old"),
        ([LEFT, RIGHT | {"collect": False}], "no trained head 'right'"),
    ],
)
def test_a_task_that_cannot_join_changes_nothing(lab, tasks, said):
    lab.inline({"tasks": [LEFT], "train.total_steps": 200}).finish()
    before = contents(lab.run)
    assert said in lab.inline({"tasks": tasks, "train.total_steps": 400}).finish(2).output
    assert contents(lab.run) == before


@pytest.mark.parametrize(
    ("tasks", "said"),
    [
        ([LEFT | {"collect": [0, 500]}, RIGHT | {"collect": [600, 1500]}], "none that is collected at step 500"),
        ([LEFT | {"collect": [500, 100]}], "a first and then a later step"),
        ([LEFT | {"collect": False}], "has none that is collected"),
        ([LEFT, RIGHT | {"as": "left"}], "'as' is for a task with 'collect: false'"),
        ([LEFT, RIGHT | {"collect": False}], "as in 'as: left'"),
        ([LEFT, RIGHT | {"collect": False, "as": "lefft"}], "Did you mean 'left'"),
        ([LEFT, toy("wide", shape=[5]) | {"collect": False, "as": "left"}], "cannot act as 'left'"),
    ],
)
def test_phases_that_cannot_work_are_refused(lab, tasks, said):
    assert said in lab.inline({"tasks": tasks}).finish(2).output


def test_steps_may_be_written_as_floats_and_a_phase_may_have_no_end():
    config = toy_config({"tasks": [LEFT | {"collect": [0, 1e3]}, RIGHT | {"collect": ["5e2", None]}]})
    assert [task.collect for task in config.tasks] == [(0, 1000), (500, None)]
