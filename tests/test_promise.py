"""A checkpoint holds one score and one set of weights, and those weights earned it."""

from helpers import assert_earns_its_score, earned_returns, toy
from mtsac.settings import schema
from mtsac.store.checkpoint import read_checkpoint
from simulation import simulate


def test_the_best_file_earns_its_score_with_evaluation_far_behind(lab, caplog, monkeypatch):
    monkeypatch.setattr(schema, "UPDATES_PER_VERSION", 1)
    settings = {"train.total_steps": 10**9, "train.compile": False, "workers.evaluators": 3, "eval.episodes": 15}
    settings |= {"eval.every_steps": 100, "eval.keep_top": 100, "log.every_seconds": 0.05}
    slow_learning = {"train.updates_per_step": 0.1, "sac.actor_learning_rate": 1e-4}
    behind = {}

    def far_behind_for_long():
        for row in lab.evaluations():
            behind.setdefault(row["version"], lab.latest("version") - row["version"])
        return sum(lag >= 20 for lag in behind.values()) >= 3

    def script(world):
        world.work_seconds = {"evaluate-0": 0.3, "evaluate-1": 0.5, "evaluate-2": 0.8}
        yield far_behind_for_long
        world.stop()  # otherwise a version would be scored after training has ended

    simulate(lab, settings | slow_learning, script)
    rows = lab.evaluations()
    kept = sorted((lab.run / "top").iterdir())
    assert len({row["return"] for row in rows}) == len(rows) == len(kept)
    assert read_checkpoint(lab.best).evaluation.mean_return == max(row["return"] for row in rows)
    for path in (lab.best, *kept):
        assert_earns_its_score(path)
    assert "is skipped" in caplog.text


def test_a_run_without_any_success_has_a_best_and_its_last_version_is_scored(lab):
    trainer = lab.train({"tasks": [toy("out of reach", goal=5.0, flag="success")], "eval.keep_top": 2}).finish()

    rows = lab.evaluations()
    best = read_checkpoint(lab.best)
    final = read_checkpoint(lab.final)
    assert {row["success"] for row in rows} == {0.0}
    assert best.evaluation.mean_return == max(row["return"] for row in rows)
    assert (final.evaluation.version, final.snapshot.env_steps) == (rows[-1]["version"], 1500)
    assert final.snapshot.version == lab.latest("version")
    assert_earns_its_score(lab.final)
    kept = sorted(earned_returns(path)["out of reach"] for path in (lab.run / "top").iterdir())
    assert kept == sorted(row["return"] for row in rows)[-2:]
    assert "updates run eagerly: the run is too short" in trainer.output
    assert f"mtsac evaluate --checkpoint {lab.best}" in trainer.output
    assert "\x1b" not in trainer.output  # plain lines in a pipe
