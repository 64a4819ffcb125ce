"""What a run ends with: the tiebreak, and a score on unseen start states."""

import pytest

import mtsac
from helpers import toy, toy_config
from mtsac.errors import RunError
from mtsac.service.display import Lines
from mtsac.service.saving import Ties
from mtsac.store.checkpoint import read_checkpoint

# Every version has 100% on the selection plan, and later versions do worse on other start states.
TIED = {"tasks": [{"suite": "own_parts:EasyFirst", "kwargs": {"skill": True}}], "eval.stop_at_success": True}
TIED |= {"eval.final_scores": True, "eval.every_steps": 100, "train.total_steps": 300, "sac.actor_learning_rate": 0.01}
TIED |= {
    "train.updates_per_step": 0.5,
    "sac.critic_learning_rate": 0.01,
    "sac.discount": 0,
    "sac.initial_temperature": 0.01,
}


@pytest.mark.parametrize("tasks", [[toy("a")], [toy("a"), "reach-v3"]], ids=["gymnasium", "mixed"])
def test_any_run_ends_with_a_score_on_other_start_states_which_repeats(lab, tasks):
    settings = {"tasks": tasks, "eval.final_scores": True, "train.total_steps": 200, "eval.max_steps": 10}
    result = mtsac.run(toy_config(settings), lab.run, inline=True)
    assert result.official is None
    assert all(task.mean_return != result.best.tasks[name].mean_return for name, task in result.unseen.tasks.items())
    seed = read_checkpoint(lab.final).checks["unseen"].plan.seed
    lab.call("collectors.evaluate", "--checkpoint", lab.final, "--trust-imports", "--seed", seed, "--strict").finish()


def test_the_progress_line_names_the_awaited_score_until_the_last_is_in(lab, monkeypatch):
    activities = []
    monkeypatch.setattr(Lines, "show", lambda _, status: activities.append(status.activity))
    settings = {"eval.final_scores": True, "train.total_steps": 200, "log.every_seconds": 1e-6}
    result = mtsac.run(toy_config(settings), lab.run, inline=True)
    assert activities[-2].startswith(f"waiting for the unseen score of version {result.best.version} (")
    assert activities[-1] == "the last scores are in"


def test_further_start_states_choose_between_versions_that_tie_even_across_a_stop(lab, monkeypatch):
    scores = []
    record = Ties.record

    def spy(ties, check):
        record(ties, check)
        scores.append(check.evaluation)
        if len(scores) == 1:
            raise RunError("stopped")

    monkeypatch.setattr(Ties, "record", spy)
    lab.inline(TIED).finish(1)
    assert "wins the tiebreak" in lab.inline(TIED).finish().output
    rows = lab.evaluations()
    best = read_checkpoint(lab.best)
    assert {row["success"] for row in rows} == {1}
    assert [score.version for score in scores] == [row["version"] for row in rows[-3:]]
    assert best.scores["tiebreak"] == max(scores, key=lambda score: (score.success, score.version))
    assert best.snapshot.version < rows[-1]["version"]
    assert best.scores.keys() == {"selected", "tiebreak", "official", "unseen"}
    assert not list((lab.run / "resume" / "tied").iterdir())
    assert "agrees" in lab.call("mtsac.inspect_checkpoint", lab.run).finish().output
    assert "is finished" in lab.inline(TIED).finish().output
