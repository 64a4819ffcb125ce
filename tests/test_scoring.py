"""Which versions are scored, when a score ends training, and what the sinks receive."""

import json
import sys

import numpy as np
import pytest

import mtsac
from helpers import TESTS, toy, toy_config
from mtsac.service.stages import EARLY_SCORE_SECONDS
from mtsac.service.training import WeightAverage
from mtsac.store.checkpoint import read_checkpoint
from mtsac.wire.messages import Evaluate
from simulation import simulate

QUICK = {"sac.actor_learning_rate": 1e-2, "sac.critic_learning_rate": 1e-2, "train.updates_per_step": 0.25}
QUICK |= {"sac.discount": 0.0, "eval.every_steps": 100, "train.total_steps": 5000}
BENCHMARK = {"eval.final_scores": True, "tasks": [{"suite": "own_parts:Targets"}]}
SHORT = {"train.total_steps": 300, "eval.every_steps": 100}


def test_stop_at_ends_the_run_on_the_version_that_the_official_plan_confirmed(lab):
    output = lab.inline(QUICK | BENCHMARK | {"train.stop_at": 1.0}).finish().output
    best = read_checkpoint(lab.best)
    last = read_checkpoint(lab.final)
    assert (best.evaluation.success, best.scores["official"].success, last.scores) == (1, 1, best.scores)
    assert lab.latest("env_steps") < 2000
    official, unseen = (next(line for line in output.splitlines() if line.startswith(name)) for name in best.checks)
    assert ("took part in stopping" in official, "took part in stopping" in unseen) == (True, False)

    assert "A higher 'train.stop_at'" in lab.inline(QUICK | BENCHMARK).finish().output
    steps = lab.latest("env_steps") + 200
    lab.inline(QUICK | BENCHMARK | {"train.stop_at": None, "train.total_steps": steps}).finish()
    assert read_checkpoint(lab.final).snapshot.env_steps == steps


@pytest.mark.parametrize(("goal", "verdict"), [(0.5, "under the official plan: 28.6% success"), (0.9, "cannot reach")])
def test_a_selection_score_that_the_official_plan_does_not_confirm_ends_nothing(lab, goal, verdict):
    settings = SHORT | {"tasks": [{"suite": "own_parts:EasyFirst"}], "train.stop_at": goal, "eval.final_scores": True}
    assert verdict in lab.inline(settings).finish().output
    assert (lab.evaluations()[0]["success"], lab.latest("env_steps")) == (1, 300)
    assert read_checkpoint(lab.best).scores["official"].tasks["only"].episodes == 7


def test_a_score_that_may_end_the_run_gets_more_evaluators_and_training_does_not_wait_for_it(lab, monkeypatch):
    def script(world):
        yield lambda: isinstance(work := world.work_of("evaluate-0"), Evaluate) and work.plan.episodes == 7
        world.frozen |= {"evaluate-0", "evaluate-1"}
        yield world.after(0.3)
        steps = lab.latest("env_steps")
        yield world.after(0.5)
        assert (lab.latest("env_steps") > steps, "evaluate-1" in world.workers) == (True, True)
        world.stop()

    monkeypatch.setattr("mtsac.service.coordinator.usable_cpus", lambda: 3)
    settings = {"tasks": [{"suite": "own_parts:EasyFirst"}], "train.stop_at": 0.9, "train.total_steps": 10**6}
    simulate(lab, settings | {"eval.every_steps": 100, "log.every_seconds": 0.1, "workers.collectors": 2}, script)


def test_the_average_weighs_each_version_by_the_updates_that_led_to_it():
    average = WeightAverage(span=100)
    for updates, weight in ((500, 8.0), (600, 4.0), (600, 99.0), (800, 0.0)):
        average.add({"weight": np.array(weight, np.float32), "count": np.array(updates)}, updates)
    assert average.tensors == {"weight": pytest.approx((4 + 4 / np.e) / np.e**2), "count": 800}


def test_averaging_changes_what_is_scored_and_not_what_is_trained_and_its_score_repeats(lab):
    digests = []
    for span in (0, 50):
        settings = SHORT | {"train.deterministic": True, "eval.averaged_updates": span, "eval.keep_top": 3}
        mtsac.run(toy_config(settings | {"eval.score_all": True}), lab.folder / str(span), inline=True)
        kept = sorted(
            map(read_checkpoint, lab.folder.glob(f"{span}/top/*")), key=lambda checkpoint: checkpoint.snapshot.version
        )
        digests.append([checkpoint.snapshot.digest for checkpoint in kept])
    assert [plain == averaged for plain, averaged in zip(*digests, strict=True)][-2:] == [False, True]
    averaged = lab.folder / "50" / "top" / f"version-{kept[-2].snapshot.version}.safetensors"
    lab.call("collectors.evaluate", "--checkpoint", averaged, "--strict", "--trust-imports").finish()


@pytest.mark.parametrize(("score_all", "steps"), [(False, [100, 500, 900, 1000]), (True, list(range(100, 1001, 100)))])
def test_a_version_waits_until_training_has_outweighed_the_last_score(lab, score_all, steps):
    settings = {"train.total_steps": 1000, "eval.every_steps": 100, "eval.score_all": score_all}
    lab.inline(settings | {"eval.step_share": 0.1, "eval.episodes": 4, "tasks": [toy("a")]}).finish()
    assert [row["env_steps"] for row in lab.evaluations()] == steps  # each score plays 40 steps


def test_without_an_official_plan_or_a_success_flag_the_return_ends_the_run(lab):
    lab.inline(QUICK | {"train.stop_at": 7.5}).finish()
    assert [row["return"] >= 7.5 for row in lab.evaluations()][-2:] == [False, True]


def test_on_score_sees_each_evaluation_and_ends_training_as_a_spent_budget_does(lab):
    seen = []
    config = toy_config({"eval.every_steps": 100})
    result = mtsac.run(config, lab.run, inline=True, on_score=lambda score: seen.append(score) or len(seen) >= 2)
    assert [score.version for score in seen] == [row["version"] for row in lab.evaluations()]
    assert read_checkpoint(result.final_file).evaluation == seen[-1]
    assert seen[-1].env_steps < 300
    assert mtsac.run(config, lab.run, on_score=pytest.fail) == result


def test_an_exception_in_on_score_reaches_the_caller_and_the_run_is_saved(lab):
    with pytest.raises(ZeroDivisionError):
        mtsac.run(toy_config(SHORT), lab.run, inline=True, on_score=lambda score: 1 / 0)
    assert "resuming from 1" in lab.inline(SHORT).finish().output


def test_score_all_keeps_waiting_versions_on_disk_through_a_stop_and_training_never_waits(lab):
    def script(world):
        yield lambda: isinstance(world.work_of("evaluate-0"), Evaluate)
        world.frozen.add("evaluate-0")
        yield lab.final.exists
        world.stop()

    settings = {"eval.score_all": True, "eval.every_steps": 200, "train.total_steps": 1200}
    simulate(lab, settings, script)
    assert (lab.evaluations(), lab.latest("eval_backlog"), lab.latest("skipped_candidates")) == ([], 5, 0)
    simulate(lab, settings)
    assert [row["env_steps"] for row in lab.evaluations()] == [200, 400, 600, 800, 1000, 1200]
    assert not list((lab.run / "resume" / "waiting").iterdir())


def test_the_last_version_gets_the_final_scores_too(lab):
    lab.inline(QUICK | BENCHMARK | {"train.total_steps": 500}).finish()
    lab.inline(QUICK | BENCHMARK | {"train.total_steps": 600, "sac.actor_learning_rate": 10.0}).finish()
    best = read_checkpoint(lab.best)
    last = read_checkpoint(lab.final)
    assert best.snapshot.version < last.snapshot.version
    assert best.checks.keys() == last.checks.keys() == {"official", "unseen"}
    lab.call("collectors.evaluate", "--checkpoint", lab.final, "--episodes", 7, "--strict", "--trust-imports").finish()


def test_a_slow_start_gets_one_early_score(lab):
    def script(world):
        world.work_seconds["collect-0"] = 1
        yield world.after(2 * EARLY_SCORE_SECONDS)
        world.stop()

    simulate(lab, {"eval.every_steps": 10**6, "log.every_seconds": 10}, script)
    assert [row["seconds"] for row in lab.evaluations()] == [pytest.approx(EARLY_SCORE_SECONDS, abs=0.5)]


def test_an_own_sink_gets_every_row_and_the_final_scores_and_a_failing_one_costs_nothing(lab):
    sinks = {"own_parts:Notebook": {"file": "notes"}, "own_parts:Failing": None}
    output = lab.inline(SHORT | BENCHMARK | {"log.sinks": sinks, "sac.objective": "own_parts:Cautious"}).finish().output
    assert output.count("the sink 'own_parts:Failing' failed") == 1
    (opened, *rows, finished, closed) = map(json.loads, (lab.folder / "notes").read_text().splitlines())
    assert (opened, closed) == (["open", 300, 0], ["close"])
    assert [values["eval/return"] for _, _, values in rows if "eval/return" in values] == [
        row["return"] for row in lab.evaluations()
    ]
    assert [values["train/action_size"] for _, _, values in rows if "train/action_size" in values][-1] == lab.latest(
        "action_size"
    )
    assert finished[1]["last/unseen/success"] == read_checkpoint(lab.final).scores["unseen"].success


@pytest.mark.libraries
def test_weights_and_biases_gets_the_config_and_scores_and_a_resume_is_the_same_run(lab, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(lab.folder))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = SHORT | {"log.sinks": {"wandb": {"mode": "offline"}}, "tasks": [toy("a")]}
    for steps in (200, 300):
        assert "failed" not in lab.inline(settings | {"train.total_steps": steps}).finish().output
    files = sorted(lab.run.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{(lab.run / 'wandb-id').read_text()}.wandb"}
    for words in (b"actor_learning_rate", b"train/critic_loss", b"eval/return", b"last/selected/return"):
        assert words in files[-1].read_bytes()
    pytest.importorskip("wandb").teardown()


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("wandb", ["mtsac.train", "--config", "smoke", "--set", "log.sinks={wandb: {}}"], "wandb"),
        ("onnxscript", ["mtsac.export", TESTS / "data" / "format-1", "x.onnx"], "onnx"),
        ("submitit", ["mtsac.sweep", "--config", "smoke", "--out", "x", "--on", "slurm"], "slurm"),
    ],
)
def test_a_feature_without_its_library_says_what_to_install(lab, monkeypatch, module, arguments, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install ".[{extra}]"' in lab.call(*arguments).finish(2).output
