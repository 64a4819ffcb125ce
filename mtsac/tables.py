"""Scores as plain text."""

from collections.abc import Sequence
from itertools import starmap
from typing import TYPE_CHECKING

from tabulate import tabulate

from mtsac.records.scores import Evaluation, Plan, TaskScore

if TYPE_CHECKING:
    from mtsac.settings.schema import Config
    from mtsac.store.checkpoint import Checkpoint

MEANINGS = {
    "selected": "it chooses the best version, whose score it biases upward",
    "tiebreak": "further goals, which chose between versions that tied",
    "official": "its benchmark's own protocol",
    "unseen": "goals that took no part in training or selection",
}


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, the others to the right."""
    return tabulate(rows, tablefmt="plain", disable_numparse=True, colalign=["left"] + ["right"] * (len(rows[0]) - 1))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.1%}"


def task_table(evaluation: Evaluation) -> str:
    def row(name: str, task: TaskScore) -> tuple[str, ...]:
        episodes = f"{task.episodes} ({task.void} void)" if task.void else str(task.episodes)
        return name + describe_head(task), percent(task.success), f"{task.mean_return:.2f}", episodes

    mean = "mean", percent(evaluation.success), f"{evaluation.mean_return:.2f}", ""
    trained, held_out = (starmap(row, some.items()) for some in (evaluation.tasks, evaluation.held_out or {}))
    return table([("task", "success", "return", "episodes"), *trained, mean, *held_out])


def describe_head(task: TaskScore) -> str:
    return f" (not trained; as {task.head})" if task.head else ""


def score_lines(checkpoint: "Checkpoint") -> str:
    meanings = dict(MEANINGS)
    if checkpoint.config.train.stop_at is not None:
        meanings["official"] += "; it took part in stopping the run"
    if checkpoint.plan.seed in checkpoint.origin.demonstrated_seeds:
        meanings |= {name: f"{meanings[name]}; demonstrations had such starts" for name in ("selected", "official")}
    fixed = {"selected": checkpoint.plan.fixed_goal}
    scores, protocol = checkpoint.scores, checkpoint.config.protocol
    lines = [_score_line(name, score, fixed.get(name, False), meanings[name]) for name, score in scores.items()]
    lines += [f"held out {score.held_out_line()} ({name})" for name, score in scores.items() if score.held_out]
    if own := [task.name for task in checkpoint.config.tasks if task.is_external]:
        lines.append(f"starts   on {', '.join(own)} they were the user's own, so the file cannot replay that score")
    lines += [f"sees     {seen}" for seen in filter(None, [describe_sight(checkpoint.config)])]
    lines += [f"given    {given.describe()} ({given.digest[:12]})" for given in checkpoint.origin.given]
    return "\n".join([*lines, *[f"protocol {protocol}"] * bool(protocol)])


def describe_sight(config: "Config") -> str:
    """Empty if the policy sees the whole of the tasks' own observation."""
    world = config.metaworld
    return ", ".join(config.policy.sees or ()) + f" ({world.image_size} px, the {world.look} look)" * bool(
        world.cameras
    )


def _score_line(name: str, score: Evaluation, fixed_goal: bool, meaning: str) -> str:
    interval = "" if score.success is None else ", 95% interval {:.1%} to {:.1%}".format(*score.interval(fixed_goal))
    independent = score.independent_episodes(fixed_goal)
    everything = independent == sum(task.episodes for task in score.tasks.values())
    episodes = counted(independent, "episode" if everything else "independent episode")
    return f"{name:<9}{score.headline()}{interval} ({episodes}; {meaning})"


def describe_plan(plan: Plan) -> str:
    ending = "ended at the first success" if plan.stop_at_success else "run to their end"
    episodes = counted(plan.episodes, "episode")
    goals = "one fixed goal" if plan.fixed_goal else "goals"
    return f"{episodes} a task, {goals} from seed {plan.seed}, at most {plan.max_steps} steps, {ending}"
