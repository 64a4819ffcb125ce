"""Describes scores and evaluation plans in plain text, for the terminal."""

from typing import TYPE_CHECKING

from mtsac.records.scores import Evaluation, Plan, TaskScore
from mtsac.table import Table

if TYPE_CHECKING:
    from mtsac.settings.schema import Config
    from mtsac.store.checkpoint import Checkpoint

SCORE_MEANINGS = {
    "selected": "it chooses the best version, whose score it biases upward",
    "tiebreak": "further starts, which chose between versions that tied",
    "official": "its benchmark's own protocol",
    "unseen": "starts that took no part in training or selection",
}


def counted(number: int, noun: str) -> str:
    """Return "1 task" or "3 tasks"."""
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def task_table(evaluation: Evaluation) -> str:
    """Tabulate the score of each trained task, then their mean, then the score of each held-out task."""
    rows = [_task_row(name, task) for name, task in evaluation.tasks.items()]
    rows.append(["mean", _percent(evaluation.success), f"{evaluation.mean_return:.2f}", ""])
    rows += [_task_row(name, task) for name, task in (evaluation.held_out or {}).items()]
    return Table.of_text(["task", "success", "return", "episodes"], rows).as_text()


def score_lines(checkpoint: "Checkpoint") -> str:
    """Describe each score of a checkpoint, and what a reader must know in order to compare it with another."""
    config, scores = checkpoint.config, checkpoint.scores
    meanings = dict(SCORE_MEANINGS)
    if config.train.stop_at is not None:
        meanings["official"] += "; it took part in stopping the run"
    if checkpoint.plan.seed in checkpoint.origin.demonstrated_seeds:
        for name in ("selected", "official"):
            meanings[name] += "; demonstrations had such starts"

    lines = [_score_line(name, score, meanings[name]) for name, score in scores.items()]
    lines += [f"held out {score.held_out_line()} ({name})" for name, score in scores.items() if score.held_out]
    if external := ", ".join(task.name for task in config.tasks if task.is_external):
        lines.append(f"starts   your loop chose them on {external}, so that score cannot be repeated")
    if observed := describe_observed_keys(config):
        lines.append(f"sees     {observed}")
    lines += [f"given    {given.describe_with_hash()}" for given in checkpoint.origin.given]
    if config.protocol:
        lines.append(f"protocol {config.protocol}")
    return "\n".join(lines)


def describe_observed_keys(config: "Config") -> str:
    """Name the observation keys and cameras that the policy gets. Return "" if it gets the whole observation."""
    text = ", ".join(config.policy.sees or ())
    if config.metaworld.cameras:
        text += f" ({config.metaworld.image_size} px, the {config.metaworld.look} look)"
    return text


def describe_plan(plan: Plan) -> str:
    """Describe an evaluation plan in one line."""
    episodes = counted(plan.episodes, "episode")
    goals = "one fixed goal" if plan.fixed_goal else "goals"
    ending = "ended at the first success" if plan.stop_at_success else "run to their end"
    return f"{episodes} a task, {goals} from seed {plan.seed}, at most {plan.max_steps} steps, {ending}"


def _task_row(name: str, task: TaskScore) -> list[str]:
    label = f"{name} (not trained; as {task.head})" if task.head else name
    episodes = f"{task.episodes} ({task.void} void)" if task.void else str(task.episodes)
    return [label, _percent(task.success), f"{task.mean_return:.2f}", episodes]


def _score_line(name: str, score: Evaluation, meaning: str) -> str:
    interval = "" if score.success is None else ", 95% interval {:.1%} to {:.1%}".format(*score.interval())
    noun = "episode" if score.independent_episodes == score.episodes else "independent episode"
    return f"{name:<9}{score.headline()}{interval} ({counted(score.independent_episodes, noun)}; {meaning})"


def _percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"
