import csv
import signal

import pytest

from helpers import contents, is_alive
from mtsac import InputError
from mtsac.store.logs import read_rows
from mtsac.sweeping.trials import plan_trials

TINY = {"train.total_steps": 200, "eval.every_steps": 100}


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
        (one.config.seed, one.config.log.label, one.config.sac.tau, one.config.network.hidden) for one in trials
    ]
    assert settings == [
        (seed, *variant, hidden)
        for seed in (0, 1)
        for variant in (("plain", 0.2), ("../ünï", 0.5))
        for hidden in ((8, 8), (4,))
    ]
    assert {(one.config.eval.score_all, one.config.sac.actor_learning_rate) for one in trials} == {(True, 3e-4)}
    assert [one.config.metaworld.goal_seed for one in trials] == [0] * 4 + [1] * 4
    assert len({one.folder.resolve().relative_to(lab.folder / "out") for one in trials}) == 8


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
    assert methods_in_the_report(lab) == [("quick", "1"), ("slow", "1")]


def test_a_sweep_runs_through_submitit(lab):
    """On its local stand-in for Slurm."""
    where = ["--on", "slurm", "--slurm", "cluster=local"]
    lab.python("mtsac.sweep", "--config", lab.config_file(TINY), "--out", "out", *where).finish()
    assert methods_in_the_report(lab) == [("seed-0", "1")]
