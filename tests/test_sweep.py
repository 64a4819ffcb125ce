"""Sweeps: which runs they make, and that they stay one experiment when they are stopped, resumed or grown."""

import csv
import signal
import sys
from unittest import mock

import pytest

from helpers import contents, is_alive, toy
from mtsac import InputError
from mtsac.settings.schema import ENDLESS
from mtsac.store.logs import read_rows
from mtsac.sweeping.progress import run_trials
from mtsac.sweeping.trials import plan_trials

without_plots = mock.patch("mtsac.reporting.writing.draw_all", lambda groups: [])  # which take most of a report's time
TINY = {"train.total_steps": 200, "eval.every_steps": 100, "train.compile": False}


def methods_in_the_report(lab):
    with (lab.folder / "out" / "report" / "summary.csv").open() as file:
        return [(row["group"], row["runs"]) for row in csv.DictReader(file)]


def test_the_runs_are_seeds_by_variants_by_values(lab):
    (variants := lab.folder / "variants.yaml").write_bytes(
        "plain:\r\n../ünï: {sac: {tau: 0.5}}\r\n".encode("utf-8-sig")
    )
    vary = ["network.hidden=[8, 8], [4]", "sac.actor_learning_rate=3e-4"]
    trials = plan_trials(str(lab.config_file()), [0, 1], vary, variants, ["sac.tau=0.2"], lab.folder / "out")
    settings = [
        (trial.config.seed, trial.config.log.label.partition(",")[0], trial.config.sac.tau, trial.config.network.hidden)
        for trial in trials
    ]
    assert settings == [
        (seed, *variant, hidden)
        for seed in (0, 1)
        for variant in (("plain", 0.2), ("../ünï", 0.5))
        for hidden in ((8, 8), (4,))
    ]
    assert {(trial.config.eval.score_all, trial.config.sac.actor_learning_rate) for trial in trials} == {(True, 3e-4)}
    assert [trial.config.metaworld.goal_seed for trial in trials] == [0] * 4 + [1] * 4
    assert len({trial.folder.resolve().relative_to(lab.folder / "out") for trial in trials}) == 8


@pytest.mark.parametrize(
    ("vary", "words"),
    [
        ("sac.tau", "expected KEY=A,B"),
        ("sac.tau=0.1,7", "must be a number"),
        ("sac.tau=0.1,0.1", "twice"),
        ("seed=1,2", "--seeds"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_runs(lab, vary, words):
    with pytest.raises(InputError, match=words):
        plan_trials(str(lab.config_file()), [0], [vary], None, [], lab.folder / "out")


@without_plots
def test_a_stopped_sweep_resumes_trains_nothing_twice_and_names_the_run_that_failed(lab):
    slow = "slow: {tasks: [{name: a, gym: 'toys:Target-v0', kwargs: {delay: 0.01}}], train.total_steps: 400}"
    (lab.folder / "variants.yaml").write_text(f"quick: {{}}\n{slow}\nbroken: {{tasks: [{{gym: Nothing-v0}}]}}")
    arguments = ["--config", lab.config_file(TINY), "--variants", "variants.yaml", "--out", "out", "--parallel", 2]
    sweep = lab.python("mtsac", "sweep", *arguments)
    sweep.wait_until(
        lambda: "finished quick" in sweep.output and read_rows(lab.folder / "out/slow/seed-0/metrics.jsonl")
    )
    runs = sweep.workers(command="mtsac.train")
    sweep.send_signal(signal.SIGINT)
    assert "resumes the sweep" in sweep.finish(128 + signal.SIGINT).output
    assert runs and not any(map(is_alive, runs))

    finished = contents(lab.folder / "out" / "quick")
    output = lab.call("mtsac.sweep", *arguments).finish(1).output
    assert "1 of 3 runs failed" in output
    assert "broken, seed 0: exit status 2 (task 'Nothing-v0': cannot make it" in output
    assert "resuming from" in (lab.folder / "out/slow/seed-0.log").read_text()
    assert contents(lab.folder / "out" / "quick") == finished
    assert methods_in_the_report(lab) == [("quick", "1"), ("slow", "1"), ("broken", "0")]


@pytest.mark.parametrize(
    ("common", "budget"),
    [([], (ENDLESS, 14)), (["train.total_steps=5e5"], (500_000, None)), (["train.max_minutes=3"], (ENDLESS, 3))],
)
def test_all_methods_have_one_budget(tmp_path, common, budget):
    trials = plan_trials("mt10.yaml", [0], ["algorithm=sac,a3c"], None, common, tmp_path)
    assert {
        (trial.config.train.total_steps, trial.config.train.max_minutes, trial.config.train.stop_at) for trial in trials
    } == {(*budget, None)}
    assert {(trial.config.eval.averaged_updates, trial.config.paces_scores) for trial in trials} == {(0, False)}


@pytest.mark.parametrize(
    ("key", "goals"),
    [
        ("tasks.right.kwargs.goal", [-0.5, 2]),
        ("tasks[0].kwargs.goal", [2, 0.5]),
        ("tasks.1.kwargs.goal", [-0.5, 2]),
        ("tasks.*.kwargs.goal", [2, 2]),
    ],
)
def test_vary_reaches_into_a_tasks_entry(lab, key, goals):
    _, trial = plan_trials(str(lab.config_file()), [0], [f"{key}=1,2"], None, [], lab.folder)
    assert ([task.kwargs["goal"] for task in trial.config.tasks], trial.config.log.label) == (goals, f"{key}=2")


@without_plots
def test_a_sweep_takes_no_later_edit_grows_by_seeds_and_is_never_mixed_or_stale(lab, monkeypatch):
    monkeypatch.syspath_prepend(lab.folder)
    method = (
        "import mtsac\nclass Loss(mtsac.Objective):\n    def target(self, nets, batch): return 0 * batch.reward + {}"
    )
    (lab.folder / "method.py").write_text(method.format(7))
    config = lab.config_file(TINY | {"sac.objective": "method:Loss"})
    written = config.read_text()

    def sweep(*options):
        sys.modules.pop("method", None)
        return lab.call("mtsac.sweep", "--config", config, "--out", "out", "--parallel", 1, *options)

    def edit_and_then_run(*arguments):
        (lab.folder / "method.py").write_text(method.format(9))
        config.write_text(written.replace("200", "300"))
        return run_trials(*arguments)

    with mock.patch("mtsac.sweeping.progress.run_trials", edit_and_then_run):
        sweep("--seeds", 1).finish()
    last = read_rows(next(lab.folder.glob("out/*/seed-1/metrics.jsonl")))[-1]
    assert (last["q"], last["env_steps"]) == (7, 200)
    config.write_text(written)
    before = contents(lab.folder / "out")
    assert "the code of 'method' differs" in sweep("--seeds", 2).finish(2).output
    (lab.folder / "method.py").write_text(method.format("7  # as it was"))
    for setting in ("sac.tau=0.5", "sac.objective_kwargs.size=1", "train.total_steps=400"):
        assert "another experiment" in sweep("--seeds", 1, "--set", setting).finish(2).output
    assert contents(lab.folder / "out") == before
    sweep("--seeds", 1, 2).finish()
    assert methods_in_the_report(lab) == [(config.stem, "2")]
    sys.modules.pop("method", None)


@pytest.mark.libraries
@without_plots
def test_a_sweep_through_submitit_saves_when_it_is_stopped_and_goes_on(lab):
    """On its local stand-in for Slurm."""
    slow = {"tasks": [toy("a", delay=0.01)], "train.total_steps": 300, "train.compile": False}
    command = (
        "mtsac.sweep",
        "--config",
        lab.config_file(slow),
        "--out",
        "out",
        "--on",
        "slurm",
        "--slurm",
        "cluster=local",
    )
    sweep, lab.run = lab.python(*command), lab.folder / "out" / "config-0" / "seed-0"
    sweep.wait_until(lambda: lab.latest("env_steps"))
    sweep.terminate()
    sweep.finish(128 + signal.SIGTERM)
    assert "resumes it" in lab.run.with_suffix(".log").read_text()
    steps = lab.latest("env_steps")
    lab.python(*command).finish()  # importing submitit in this process would close all logging handlers
    assert f"resuming from {steps} steps" in lab.run.with_suffix(".log").read_text()
    assert methods_in_the_report(lab) == [("config-0", "1")]
