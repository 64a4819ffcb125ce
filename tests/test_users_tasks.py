"""Tasks that meddle, fail, or come in unusual units."""

import os

import numpy as np
import pytest
import torch

import mtsac
from helpers import ENDLESS, toy, toy_config, train
from mtsac.config.settling import settle
from mtsac.store.checkpoint import read_checkpoint
from odd_tasks import odd

SHORT = {"train.total_steps": 300, "eval.every_steps": 10**6, "train.compile": False}
REACHING = {"network.hidden": [32, 32], "sac.batch_size": 64, "eval.episodes": 30, "log.tensorboard": False}
REACHING |= {"network.critic_hidden": [32, 32], "train.warmup_steps": 300, "train.compile": False}
REACHING |= {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2}
REACHING |= {"train.total_steps": 3000, "train.stop_at": 1.0, "eval.every_steps": 200, "eval.final_scores": False}


def limit(steps):
    return {"class": "gymnasium.wrappers:TimeLimit", "kwargs": {"max_episode_steps": steps}}


@pytest.mark.parametrize(
    "task",
    [
        odd("OddReach", unit=0.002),
        odd("OddReach", unit=1e-7),
        odd("OddReach", bound=1000),
        odd("OddReach", bound=1000, clips=False) | {"action_range": [-1, 1]},
        odd("OddReach", offset=5) | {"wrappers": [{"class": "gymnasium.wrappers:NormalizeObservation"}]},
        odd("OddReach", offset=5) | {"wrappers": [{"class": "odd_tasks:OwnNormalizer"}]},
        odd("Scaled", offset=50),
    ],
    ids=lambda task: f"{task['kwargs']}{task.get('wrappers', '')}",
)
def test_an_awkward_task_is_solved_without_a_warning_and_its_score_repeats(lab, caplog, task):
    assert mtsac.run(mtsac.load_config(REACHING | {"tasks": [task]}), lab.run, inline=True).best.success == 1
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []
    lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--strict").finish()


def test_clipping_wrappers_are_removed_together_with_the_normalisers_inside_them():
    env = mtsac.make_task({"tasks": [odd("Scaled", offset=50, clips=False, bound=4.0)]}, "a")
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.float32([4]))
    assert (observation[0], reward) == pytest.approx((51.2, observation[1] - 51.2))


def test_wide_bounds_whose_useful_part_cannot_be_found_are_refused_with_what_to_set(lab):
    for bound in (1000, 1e30):
        assert (
            "'action_range: [-1, 1]'"
            in lab.inline({"tasks": [odd("OddReach", bound=bound, clips=False)]}).finish(2).output
        )


def test_a3c_scales_extreme_units_by_itself(lab):
    settings = {"algorithm": "a3c", "a3c.discount": 0.0, "a3c.learning_rate": 1e-2, "train.total_steps": 2500}
    settings |= {"eval.every_steps": 10**6}
    lab.inline(
        settings | {"tasks": [odd("InUnits", goal=0.0, lean=0.3, rewards=1e6, observations=[1e6, 1e6])]}
    ).finish()
    actions = [mtsac.load_policy(lab.run).episode("a")([x, 1e6]).item() for x in (0.2e6, 1.8e6)]
    assert actions == pytest.approx([-0.48, 0.48], abs=0.25)


@pytest.mark.parametrize("quirk", ["global stream", "curriculum"])
def test_a_score_repeats_though_its_task_keeps_state_or_draws_from_the_global_stream(lab, quirk):
    settings = {"tasks": [odd("Quirky", quirk=quirk)], "eval.every_steps": 100}
    assert "warning" not in lab.inline(SHORT | settings).finish().output
    lab.call("collectors.evaluate", "--checkpoint", lab.final, "--trust-imports", "--strict").finish()


@pytest.mark.parametrize(
    ("task", "discount", "steps"),
    [
        ({"gym": "Pendulum-v1", "wrappers": [limit(500)]}, 0.975, 10_000),
        ({"gym": "Pendulum-v1", "wrappers": [limit(150)]}, 0.9667, 10_000),
        ({"suite": "own_parts:Targets", "name": "up", "wrappers": [limit(15_000)]}, 0.995, 15_000),
    ],
)
def test_the_shortest_time_limit_sets_the_discount_and_the_episode_lengths(task, discount, steps):
    config = settle(mtsac.load_config({"tasks": [task]})).config
    assert (config.sac.discount, config.train.episode_steps, config.eval.max_steps) == (discount, steps, steps)


@pytest.fixture
def usual_torch():
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)


@pytest.mark.parametrize("algorithm", ["sac", "a3c"])
def test_a_run_does_not_notice_what_a_task_changes(lab, usual_torch, monkeypatch, algorithm):
    monkeypatch.chdir(lab.folder)
    monkeypatch.setattr("sys.argv", ["script", "--unknown"])
    settings = SHORT | {"algorithm": algorithm, "policy.action_repeat": 2}
    clean = mtsac.run(toy_config(settings | {"tasks": [toy("a", goal=0.7)]}), "clean", inline=True)
    config = toy_config(settings | {"tasks": [odd("Meddling", settings={"goal": 0.7})]})
    assert mtsac.run(config, "run", inline=True).best.digest == clean.best.digest
    assert read_checkpoint(lab.best).config.tasks[0].kwargs == {"settings": {"goal": 0.7}}
    assert os.getcwd() == str(lab.folder)


@pytest.mark.parametrize(
    "units",
    [{"rewards": 1e6}, {"rewards": 1e-6}, {"observations": [1e-6, 1e-6]}, {"observations": [1e6, 1e6]}],
    ids=str,
)
def test_a_task_in_extreme_units_is_learned(tmp_path, units):
    quick = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.5}
    quick |= {"train.compile": False}
    settings = {"tasks": [odd("InUnits", goal=0.0, lean=0.3, **units)], "train.total_steps": 500, "sac.discount": 0.0}
    policy = train(tmp_path, quick | settings | {"sac.initial_temperature": 0.1, "sac.normalize_returns": True})[0]
    actions = [policy.episode("a")(np.array([x, 1]) * units.get("observations", 1)).item() for x in (0.2, 1.8)]
    assert actions == pytest.approx([-0.48, 0.48], abs=0.25)


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (odd("Quirky", quirk="int32 seed"), {"seed": 3000}, "the new best"),
        (odd("Quirky", quirk="owns its class"), {}, "instances of task 'a' in one process share state"),
        ({"name": "a", "gym": "Pendulum-v1", "wrappers": [limit(500)]}, {}, "ends after 200 steps, before its outer"),
        (toy("a"), {"log.info": ["mis"]}, "names ['mis'], which no task has given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusual_task_trains_and_the_cause_is_named(lab, task, settings, words):
    assert words in lab.inline(SHORT | {"tasks": [task]} | settings).finish().output
    assert lab.latest("task_faults") == 0


def test_a_clean_task_gets_no_warning(lab):
    assert "warning" not in lab.inline({"train.total_steps": 600}).finish().output


def test_instances_that_share_a_world_run_one_at_a_time(lab):
    lab.inline(SHORT | {"tasks": [odd("Quirky", quirk="shares a world")], "log.info": ["own"]}).finish()
    assert lab.latest("tasks")["a"]["info"] == {"own": 1}


@pytest.mark.parametrize(
    ("quirk", "words"),
    [("old reset", "old Gym interface"), ("old step", "old Gym interface"), ("exits", "sys.exit(1)")],
)
def test_a_task_that_cannot_work_is_refused_by_name(lab, quirk, words):
    output = lab.inline({"tasks": [odd("Quirky", quirk=quirk)]}).finish(2).output
    assert "task 'a'" in output
    assert words in output


def test_episodes_run_to_the_tasks_own_limit_and_a_cut_is_reported(lab):
    settings = {"tasks": [odd("Long")], "train.total_steps": 2100, "workers.chunk_episodes": 1, "eval.episodes": 1}
    settings |= {"train.updates_per_step": 1e-3, "train.compile": False}
    output = lab.inline(settings).finish().output
    assert "cut" not in output.replace(str(lab.folder), "")
    assert lab.latest("tasks")["a"]["episodes"] == 1

    lab.run = lab.folder / "short"
    output = lab.inline(settings | {"train.episode_steps": 50, "eval.max_steps": 20}).finish().output
    assert "[cut by eval.max_steps: 1]" in output
    assert (lab.latest("tasks")["a"]["cut"], lab.evaluations()[-1]["tasks"]["a"]["cut"]) == (2100 / 50, 1)


def test_a_headline_names_the_tasks_without_a_flag_and_counts_independent_episodes(lab):
    tasks = [odd("Quirky", "same", quirk="ignores its seed", flag="success"), toy("varied", "Flash"), toy("silent")]
    output = lab.inline(SHORT | {"tasks": tasks, "eval.episodes": 4}).finish().output
    assert "success (no success flag from 'silent')" in output
    assert "(9 independent episodes;" in output


def test_one_bad_start_voids_its_episode_and_the_score_still_repeats(lab):
    output = lab.inline(SHORT | {"tasks": [odd("Quirky", quirk="bad start", flag="success")]}).finish().output
    assert "no valid start state" in output
    assert "[void episodes: 1]" in output
    lab.call("collectors.evaluate", "--checkpoint", lab.run, "--trust-imports", "--strict").finish()


def test_rare_faults_and_non_finite_numbers_cost_only_their_episodes(lab):
    tasks = [toy(fault, "Faulty", fault=fault, share=0.3) for fault in ("observation", "reward")]
    trigger = lab.folder / "raise now"
    trigger.touch()
    output = (
        lab.inline({"tasks": [*tasks, toy("raise", "Faulty", fault="raise", trigger=str(trigger))]}).finish().output
    )
    assert (lab.latest("task_faults"), lab.latest("bad_messages")) == (1, 0)
    tally = lab.latest("tasks")["reward"]
    unfinished = tally["steps"] - (10 * tally["episodes"] - 7 * tally["void"])  # the budget may end inside an episode
    assert 0 <= unfinished < 10 < tally["void"]
    assert "met a non-finite number" in output
    with np.load(max((lab.run / "resume").glob("state-*"))) as state:
        assert all(np.isfinite(array).all() for array in state.values())


def test_a_task_that_keeps_raising_ends_the_run_with_its_name_and_traceback(lab):
    output = lab.inline({"tasks": [toy("fine"), toy("brökén", "Faulty", fault="raise")]}).finish(1).output
    assert "error: task 'brökén' failed 8 times in a row" in output
    assert 'raise ZeroDivisionError("the toy broke")' in output


def test_every_task_is_closed_in_one_process_also_when_the_run_fails(lab):
    owner = odd("OwnsASimulator", folder=str(lab.folder))
    lab.inline(ENDLESS | {"tasks": [owner, toy("b", "Faulty", fault="raise")], "eval.every_steps": 20}).finish(1)
    assert not list(lab.folder.glob("open-*"))
