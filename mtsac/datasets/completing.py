"""From an episode as somebody saved it to a whole one, by what is known of its task."""

from typing import Any, NamedTuple

import numpy as np

from mtsac.datasets.columns import Reading
from mtsac.envs.probe import TaskTraits
from mtsac.records.episode import Episode
from mtsac.settings.schema import Task
from mtsac.spaces import trees
from mtsac.spaces.task_spaces import Spaces

_PAST_THE_BOUNDS = 0.25  # of half their range: up to here, actions are clipped
_TINY_ACTIONS = 0.03  # of the same: a dataset that stays within this is in other units
_IDLE_STEPS = 10


class Target(NamedTuple):
    """The task that episodes are for."""

    task: Task
    spaces: Spaces
    traits: TaskTraits
    goal_rewards: Any = None  # from observations to the rewards between them, if the task can say


def whole_episode(reading: Reading, target: Target) -> Episode:
    """A ValueError says what cannot be right."""
    actions, observations = _actions(reading, target), reading.observations(target.spaces)
    steps, traits = len(actions), target.traits
    if len(observations) not in (steps, steps + 1):
        raise ValueError(f"it has {len(observations)} observations for {steps} actions, and needs as many or one more")
    rewards, flags, ended = (reading.by_step(role, steps) for role in ("rewards", "success", "terminated"))
    lacks_last = len(observations) == steps
    observations += observations[-1:] * lacks_last
    if rewards is None and target.goal_rewards:
        rewards = target.goal_rewards(observations)
    rewards, flags = _rewards_and_flags(rewards, flags, traits, steps)
    # Without a word of how it ended: a task may have ended an episode that stops at its first success.
    stops_at_success = flags is not None and flags[-1] > 0 and not flags[:-1].any()
    terminated = bool(stops_at_success and traits.may_end if ended is None else ended.any() and traits.may_end)
    if ended is not None and terminated:
        steps = int(ended.argmax()) + 1
    if lacks_last and steps == len(actions) > 1 and not (terminated or stops_at_success):
        steps -= 1  # rather than a step that leads nowhere
    success = None if flags is None else bool(flags[-1] if target.task.success_at == "last" else flags.any())
    # A dataset that does not say who acted counts as demonstrations, but for the episodes that fail.
    expert = reading.by_step("expert", len(actions))
    shown = np.full(steps, success is not False) if expert is None else expert[:steps] > 0
    return Episode(
        task=target.task.name,
        observations=trees.stack(observations[: steps + 1]),
        actions=actions[:steps],
        rewards=rewards[:steps],
        terminated=terminated,
        success=success,
        expert=shown,
    )


def without_idle_start(episode: Episode, target: Target) -> Episode:
    """Cut the steps before anybody has begun to act."""
    return episode.between(_idle_steps(episode.actions, episode.each_observation(), target), len(episode))


def takes_rewards_from_file(reading: Reading, target: Target) -> bool:
    """Return whether the rewards are the file's own, and not worked out from the task as it is now."""
    return bool(reading.key_of("rewards")) and not target.traits.pays_the_flag


def check_units(largest: np.ndarray) -> None:
    """`largest`: of each action dimension over a dataset, where the task's bounds are -1 and 1."""
    used = largest[largest > 0]
    if 2 * np.count_nonzero(used < _TINY_ACTIONS) > len(used):
        raise ValueError(
            f"most of its actions use under {_TINY_ACTIONS:.0%} of the task's range, so they seem to be in other units"
        )


def _actions(reading: Reading, target: Target) -> np.ndarray:
    spaces, space = target.spaces, target.traits.actions
    actions = reading.actions(1 if spaces.choices else len(spaces.tasks[0].low))
    if spaces.choices:
        choices = spaces.tasks[0].low[0] + np.arange(spaces.choices)
        low, high, wrong = choices[0], choices[-1], ~np.isin(actions, choices)
    else:
        low, high = (np.ravel(getattr(space, end)).astype(float) for end in ("low", "high"))
        margin = _PAST_THE_BOUNDS * np.subtract(spaces.tasks[0].high, spaces.tasks[0].low) / 2
        wrong = (actions < low - margin) | (actions > high + margin)
    if wrong.any():
        step = np.argwhere(wrong)[0][0]
        raise ValueError(
            f"its action at step {step} is {actions[step].round(3).tolist()}, and the task's run from {low} to {high}. "
            "Convert them to the task's units, or clip them if the task does"
        )
    return actions


def _rewards_and_flags(
    rewards: np.ndarray | None, flags: np.ndarray | None, traits: TaskTraits, steps: int
) -> tuple[np.ndarray, np.ndarray | None]:
    looks_sparse = rewards is not None and len(set(rewards)) <= 2 and set(rewards) <= {-1, 0, 1}
    idle = traits.idle_reward
    if traits.pays_the_flag and flags is None and rewards is not None and not looks_sparse:
        raise ValueError("it has dense rewards and no success flags, and the task pays only for success")
    if rewards is None or (traits.pays_the_flag and flags is not None):
        if idle not in (0, -1):
            raise ValueError("it has no rewards, and the task pays dense ones")
        flags = np.arange(steps) == steps - 1 if flags is None else flags > 0
        return idle + flags.astype(float), flags
    if idle is None and looks_sparse and np.count_nonzero(np.diff(rewards)) < steps / 4 and steps > _IDLE_STEPS:
        raise ValueError(f"its rewards are all of {sorted(set(rewards.tolist()))}, and the task pays dense ones")
    if flags is None and looks_sparse and idle in (0, -1) and (idle == 0 or rewards.max() > idle):
        flags = rewards > idle
    return rewards, flags


def _idle_steps(actions: np.ndarray, observations: list[Any], target: Target) -> int:
    """How many at its start come before anybody has begun to act."""
    bounds = target.spaces.tasks[0]
    width = np.subtract(bounds.high, bounds.low) if bounds.high else 1.0
    still = int(np.argmax((np.abs(actions - actions[0]) > 0.025 * width).any(1)))
    if still < _IDLE_STEPS:
        return 0
    first, start = (np.concatenate(trees.list_arrays(observations[at]), axis=None, dtype=float) for at in (0, still))
    later = (np.concatenate(trees.list_arrays(one), axis=None, dtype=float) for one in observations[still:])
    drift, travel = np.linalg.norm(start - first), max(np.linalg.norm(one - start) for one in later)
    return still if drift / still < 0.1 * travel / (len(actions) - still) else 0
