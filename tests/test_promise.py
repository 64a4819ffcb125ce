"""A checkpoint holds one score and one set of weights, and those weights earned it."""

import signal

from helpers import ENDLESS, assert_earns_its_score, earned_returns, toy
from mtsac.store.checkpoint import read_checkpoint


def test_the_best_file_earns_its_score_with_evaluation_far_behind(lab):
    settings = {"workers.evaluators": 0, "eval.episodes": 15, "eval.every_steps": 100, "eval.keep_top": 100}
    slow_learning = {"train.publish_every": 1, "train.updates_per_step": 0.1, "sac.actor_learning_rate": 1e-4}
    traces = [lab.folder / f"evaluator-{index}-worked" for index in range(3)]
    for trace, delay in zip(traces, ("0.02", "0.04", "0.08"), strict=True):
        lab.worker("evaluate", TOY_DELAY=delay, TOY_TRACE=str(trace))
    trainer = lab.train(ENDLESS | settings | slow_learning)

    behind, published = {}, 0

    def far_behind_for_long():
        nonlocal published
        newest = lab.latest("version")  # read first: it was out before any row that the next poll finds new
        for row in lab.evaluations():
            behind.setdefault(row["version"], published - row["version"])
        published = newest
        return sum(lag >= 20 for lag in behind.values()) >= 3 and all(trace.exists() for trace in traces)

    trainer.wait_until(far_behind_for_long)
    trainer.send_signal(signal.SIGTERM)  # so that no version is scored after training has stood still
    trainer.finish(128 + signal.SIGTERM)

    rows, kept = lab.evaluations(), sorted((lab.run / "top").iterdir())
    assert len({row["return"] for row in rows}) == len(rows) == len(kept)
    assert read_checkpoint(lab.best).evaluation.mean_return == max(row["return"] for row in rows)
    for path in (lab.best, *kept):
        assert_earns_its_score(path)
    assert "is skipped" in trainer.output


def test_a_run_without_any_success_has_a_best_and_its_last_version_is_scored(lab):
    trainer = lab.train({"tasks": [toy("out of reach", goal=5.0, flag="success")], "eval.keep_top": 2}).finish()

    rows, best, final = lab.evaluations(), read_checkpoint(lab.best), read_checkpoint(lab.final)
    assert {row["success"] for row in rows} == {0.0}
    assert best.evaluation.mean_return == max(row["return"] for row in rows)
    assert (final.evaluation.version, final.snapshot.env_steps) == (rows[-1]["version"], 1500)
    assert final.snapshot.version == lab.latest("version")
    assert_earns_its_score(lab.final)
    kept = sorted(earned_returns(path)["out of reach"] for path in (lab.run / "top").iterdir())
    assert kept == sorted(row["return"] for row in rows)[-2:]
    assert "updates run eagerly: the run is too short" in trainer.output
    assert f"collectors.evaluate --checkpoint {lab.best}" in trainer.output
    assert "\x1b" not in trainer.output  # plain lines in a pipe
