"""A score counts only the policy's own work, on starts that it was not given, while its task is unchanged."""

import shutil
from unittest import mock

import numpy as np
import pytest

import mtsac
from collectors.client import CollectorClient
from helpers import TESTS, stored_rows, toy_config, train
from loops import OWN, play
from mtsac.envs.probe import is_scored_at_the_end
from mtsac.envs.task_set import TaskSet
from mtsac.records.scores import SEED_STRIDE, Plan
from mtsac.store.checkpoint import read_checkpoint

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
SHORT = {"train.total_steps": 20, "train.warmup_steps": 10, "train.compile": False, "eval.every_steps": 10**6}
FORMS = "gym", "batch", "hardware"


def task(kind, form="gym", **kwargs):
    name = f"changing_tasks:{kind}-v0"
    if form == "batch":
        kwargs |= {"id": name, "num_envs": 3, "vectorization_mode": "sync"}
        return {"name": "a", "vector": "gymnasium:make_vec", "kwargs": kwargs}
    return {"name": "a", "gym": name, "kwargs": kwargs} | ({"instances": 1} if form == "hardware" else {})


def score(lab, entry, overrides=None):
    """Return the last score of a run that ends before its first update, so that its weights follow from the seed."""
    settings = SHORT | {"tasks": [entry], "train.warmup_steps": 20, "policy.normalize": False}
    settings |= {"policy.history": 4} | (overrides or {})  # as hardware has by default
    if "instances" in entry:
        mtsac.run(toy_config(settings | {"workers.collectors": 0, "workers.evaluators": 0}), lab.run)
    else:
        lab.inline(settings).finish()
    return lab.evaluations()[-1]["tasks"]["a"]


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("key", ["success", "is_success", "succeed", "solved", "next.success"])
def test_success_is_read_under_the_fields_keys(lab, key, form):
    assert score(lab, task("Flagged", form, key=key))["success"] == 1


@pytest.mark.parametrize("form", FORMS[:2])
@pytest.mark.parametrize("value", [0.2, "n"])
def test_a_flag_that_is_no_boolean_is_refused(lab, value, form):
    settings = SHORT | {"tasks": [task("Flagged", form, value=value)]}
    assert "must be True, False, 0 or 1" in lab.inline(settings).finish(1).output


@pytest.mark.parametrize("form", FORMS)
def test_a_takeover_as_gym_hil_reports_it_is_stored_and_makes_a_scored_episode_void(lab, form, monkeypatch):
    # So that the saved state shows a robot's rows too.
    monkeypatch.setattr("mtsac.agents.off_policy.OffPolicy._replay_state", lambda learner: learner.replay.state())
    result = score(lab, task("Teleoperated", form), {"train.total_steps": 30, "train.warmup_steps": 30})
    assert (result["success"], result["void"]) == (0, 2)
    with np.load(max(lab.run.glob("resume/state-*"))) as state:
        is_expert, actions = state["replay.0.demonstration"], state["replay.0.steps"][:, 0]
    assert (is_expert.mean(), set(actions[is_expert])) == (pytest.approx(0.2, abs=0.05), {0.25})


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_takeover_without_its_action_is_refused(lab, form):
    settings = SHORT | {"tasks": [task("Teleoperated", form, names_the_action=False)]}
    assert "not the action that was executed" in lab.inline(settings).finish(1).output


@pytest.mark.parametrize(
    ("entry", "settings", "success", "cut"),
    [
        ({}, {}, 1, None),
        ({"success_at": "last"}, {}, 0, None),
        ({}, {"eval.stop_at_success": True}, 1, None),
        ({}, {"eval.max_steps": 1}, 0, 3),
    ],
)
def test_one_task_is_scored_alike_alone_in_a_batch_and_as_hardware(lab, entry, settings, success, cut):
    scores = []
    for form in FORMS:
        scores.append(score(lab, task("Flagged", form) | entry, settings | {"eval.episodes": 3}))
        shutil.rmtree(lab.run)
    assert {(result["success"], result.get("cut")) for result in scores} == {(success, cut)}
    assert [result["return"] for result in scores] == pytest.approx([scores[0]["return"]] * 3, rel=1e-5)


def test_hardware_runs_without_a_wrapper_whose_statistics_no_checkpoint_would_hold(lab):
    wrappers = {"wrappers": [{"class": "gymnasium.wrappers:NormalizeObservation"}]}
    plain = score(lab, task("Point"))
    shutil.rmtree(lab.run)
    assert score(lab, task("Point", "hardware") | wrappers)["return"] == pytest.approx(plain["return"], rel=1e-5)
    assert read_checkpoint(lab.best).config.tasks[0].unwrap == ("NormalizeObservation",)


def test_envpools_fetch_is_scored_at_its_last_step():
    base = type("_GymnasiumRoboticsFetchEnvPool", (), {"unwrapped": property(lambda self: self)})  # as EnvPool names it
    assert is_scored_at_the_end(type("GymnasiumRoboticsFetchGymnasiumEnvPool", (base,), {})())


def test_record_plays_no_start_of_any_score_of_a_run_with_a_usual_seed():
    def goals(start):
        """As a seed of `reset`, and as Meta-World's goal set and goal."""
        return start.reset_seed, ((start.seed + start.goal // 50 * SEED_STRIDE) % 2**32, start.goal % 50)

    recorded = {goal for episode in range(5000) for goal in goals(Plan(1, 0, 1, False).unscored_start(episode))}
    for seed in range(200):
        tasks = TaskSet(mtsac.load_config({"tasks": ["reach-v3"], "seed": seed}))
        for plan in tasks.plans().values():
            assert not recorded & {goal for episode in range(plan.episodes) for goal in goals(plan.start(episode))}


def demonstration(file, place):
    np.savez(file, observations=np.float32([[place], [place + 0.05]]), actions=[[0.5]], rewards=[-0.3])
    return str(file)


def start_of(seed, episode):
    return np.random.default_rng((seed * SEED_STRIDE + episode) % 2**31).uniform(-1, 1)


GIVEN = SHORT | {"eval.final_scores": True, "eval.episodes": 3, "train.offline_updates": 2}


@pytest.mark.parametrize("form", FORMS[:2])
def test_a_run_is_scored_on_other_starts_than_its_demonstrations_have_and_so_is_its_child(lab, form):
    files = [demonstration(lab.folder / f"{seed}.npz", start_of(seed, 2)) for seed in (0, SEED_STRIDE)]
    lab.inline(GIVEN | {"tasks": [task("Point", form)], "demonstrations": files}).finish()
    child = SHORT | {"tasks": [task("Point", form)], "eval.final_scores": True, "eval.episodes": 3}
    lab.inline(child, "--init-from", lab.run, run=lab.folder / "child").finish()
    for checkpoint in map(read_checkpoint, (lab.run, lab.folder / "child")):
        seeds = checkpoint.plan.seed, checkpoint.checks["unseen"].plan.seed
        assert seeds == (1000 * SEED_STRIDE, 1001 * SEED_STRIDE)


def test_other_demonstrations_leave_the_plans_as_they_are(lab):
    lab.inline(GIVEN | {"tasks": [task("Point")], "demonstrations": demonstration(lab.folder / "a.npz", 0.3)}).finish()
    assert (read_checkpoint(lab.run).plan.seed, read_checkpoint(lab.run).checks["unseen"].plan.seed) == (0, SEED_STRIDE)


def test_where_every_start_is_demonstrated_there_is_no_unseen_score(lab):
    settings = {"tasks": [task("Point", fixed_start=True)], "demonstrations": demonstration(lab.folder / "a.npz", 0.5)}
    assert "demonstrations had such starts" in lab.inline(GIVEN | settings).finish().output
    assert read_checkpoint(lab.run).checks == {}
    assert "is finished" in lab.inline(GIVEN | settings).finish().output


def test_a_run_of_format_3_that_was_given_its_unseen_starts_goes_on_with_others(lab):
    shutil.copytree(TESTS / "data" / "format-3-demonstrations", lab.run)
    lab.call("mtsac.train", "--inline", "--run-dir", lab.run, "--set", "train.total_steps=140").finish()
    assert read_checkpoint(lab.final).checks["unseen"].plan.seed == 1001 * SEED_STRIDE


@pytest.mark.parametrize(("noisy", "changes_at"), [(False, 1), (True, 1), (False, 3)])
@without_plots
def test_a_score_from_an_easy_stage_does_not_stay_the_best(lab, noisy, changes_at):
    harder, seen = lab.folder / "harder", []

    def make_it_harder(evaluation):
        seen.append(evaluation)
        if len(seen) == changes_at:
            harder.touch()

    settings = {"tasks": [task("Curriculum", harder=str(harder), noisy=noisy)], "eval.episodes": 4}
    settings |= {"train.total_steps": 500, "eval.every_steps": 100, "train.compile": False, "eval.keep_top": 1}
    result = mtsac.run(toy_config(settings), lab.run, inline=True, on_score=make_it_harder)
    assert (seen[0].success, result.best.success) == (1, 0)
    assert result.best.stage == 1 or noisy  # where chance can look like a further change
    assert [read_checkpoint(path).evaluation.success for path in lab.run.glob("top/*")] == [0]
    # It is noticed by the first score after the change, and the last version is scored in the new stage.
    assert all(evaluation.stage for evaluation in seen[changes_at + 1 :])
    assert not any(evaluation.stage for evaluation in seen[:changes_at])
    assert read_checkpoint(lab.final).evaluation.stage == result.best.stage
    assert "agrees" in lab.call("mtsac.inspect_checkpoint", lab.run).finish().output
    assert "changed while it trained" in lab.call("mtsac.report", lab.run).finish().output


def test_a_task_that_stays_as_it_is_has_one_stage_and_few_episodes_are_played_again(lab):
    settings = {"tasks": [task("Point", diary=str(diary := lab.folder / "diary"))], "eval.episodes": 10}
    lab.inline(settings | {"train.total_steps": 1000, "eval.every_steps": 100, "train.compile": False}).finish()
    assert not any("stage" in row for row in lab.evaluations())
    scored = sum(float(line) in {start_of(0, n) for n in range(10)} for line in diary.read_text().split())
    assert 100 < scored < 130


def test_stock_tasks_are_never_played_again():
    tasks = ["reach-v3", {"gym": "Pendulum-v1"}, task("Point")]
    assert TaskSet(mtsac.load_config({"tasks": tasks})).changeable() == [2]


def test_a_robots_score_from_an_easy_stage_does_not_stay_the_best(lab):
    trainer, easy = (
        lab.train(OWN | {"train.compile": False, "train.total_steps": 80, "eval.every_steps": 20, "eval.episodes": 4}),
        4,
    )
    with CollectorClient(lab.run) as client:
        for episode in client.episodes():
            easy -= episode.scored
            play(episode, success=lambda actions, easy=easy: easy >= 0)
    trainer.finish()
    assert (lab.evaluations()[0]["success"], read_checkpoint(lab.best).evaluation.success) == (1, 0)


@pytest.mark.parametrize("kind", ["One", "InOneWorld"])
def test_two_episodes_never_share_one_simulator_object(tmp_path, kind):
    settings = {"tasks": [task(kind)], "train.total_steps": 100, "policy.normalize": False}
    place, action, _, _, reached = stored_rows(train(tmp_path, settings)[1].replay, 0).T
    assert reached - place == pytest.approx(0.1 * action, abs=1e-6)


def test_a_batch_whose_sub_environments_are_one_object_is_refused(lab):
    entry = {"name": "a", "vector": "changing_tasks:batch_of_one_object"}
    assert "share one simulator object" in lab.inline({"tasks": [entry]}).finish(2).output
