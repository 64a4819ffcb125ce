"""Tasks that meddle, fail, or come in unusual units."""

import os

import numpy as np
import pytest
import torch

import mtsac
from benchmarks.turns import Turns
from helpers import ENDLESS, toy, toy_config
from mtsac.store.checkpoint import read_checkpoint
from odd_tasks import odd

SHORT = {"train.total_steps": 300, "eval.every_steps": 10**6}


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
    settings = {"tasks": [odd("InUnits", goal=0.0, lean=0.3, **units)], "train.total_steps": 700, "sac.discount": 0.0}
    policy = Turns(
        toy_config(quick | settings | {"sac.initial_temperature": 0.1, "sac.normalize_returns": True}), tmp_path
    ).finish()
    actions = [policy.episode("a")(np.array([x, 1]) * units.get("observations", 1)).item() for x in (0.2, 1.8)]
    assert actions == pytest.approx([-0.48, 0.48], abs=0.25)


@pytest.mark.parametrize(
    ("task", "settings", "words"),
    [
        (odd("InUnits", rewards=1e6), {}, "Set 'sac.reward_scale'"),
        (odd("InUnits", rewards=1e6), {"algorithm": "a3c"}, "Lower 'a3c.reward_scale'"),
        (odd("InUnits", observations=[1e6, 1]), {"algorithm": "a3c"}, "'policy.normalize' is off"),
        (
            odd("InUnits", observations=[1, 1e-5]),
            {"train.total_steps": 600},
            "observation 1 of task 'a' varies by only",
        ),
        (odd("Quirky", quirk="huge bounds"), {}, "acts between [-1.] and [1.]"),
        (toy("a", low=-1e6, high=1e6), {}, "span 2e+06"),
        (odd("Quirky", quirk="int32 seed"), {"seed": 3000}, "the new best"),
        (odd("Quirky", quirk="owns its class"), {}, "instances of task 'a' in one process share state"),
        (toy("a") | {"wrappers": [{"class": "gymnasium.wrappers:NormalizeObservation"}]}, {}, "scores will not repeat"),
        (toy("a"), {"log.info": ["mis"]}, "names ['mis'], which no task has given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusual_task_trains_and_the_cause_is_named(lab, task, settings, words):
    assert words in lab.inline(SHORT | {"tasks": [task]} | settings).finish().output
    assert lab.latest("task_faults") == 0


def test_a_clean_task_gets_no_warning(lab):
    assert "warning" not in lab.inline().finish().output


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


def test_episodes_run_to_the_tasks_own_limit_and_any_cut_is_told(lab):
    settings = {"tasks": [odd("Long")], "train.total_steps": 2100, "workers.chunk_episodes": 1, "eval.episodes": 1}
    assert "cut" not in lab.inline(settings | {"train.updates_per_step": 1e-3}).finish().output.replace(
        str(lab.folder), ""
    )
    assert lab.latest("tasks")["a"]["episodes"] == 1

    lab.run = lab.folder / "short"
    output = lab.inline(settings | {"train.episode_steps": 50, "eval.max_steps": 20}).finish().output
    assert "warning: a training episode of task 'a' was cut at 50 steps" in output
    assert "[cut by eval.max_steps: 1]" in output
    assert (lab.latest("tasks")["a"]["cut"], lab.evaluations()[-1]["tasks"]["a"]["cut"]) == (2100 / 50, 1)


def test_a_headline_names_the_tasks_that_it_leaves_out_and_counts_independent_episodes(lab):
    tasks = [odd("Quirky", "same", quirk="ignores its seed", flag="success"), toy("varied", "Flash"), toy("silent")]
    output = lab.inline(SHORT | {"tasks": tasks, "eval.episodes": 4}).finish().output
    assert "success on 2 of 3 tasks (no success flag from 'silent')" in output
    assert "(5 independent episodes;" in output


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
