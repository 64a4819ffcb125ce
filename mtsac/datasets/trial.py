"""Plays a simulated task for a short while, to settle what a dataset leaves open about that task.

The task's spaces do not say whether it ends at a success, or what it pays far from its start. A trial finds that out
by following the dataset's own actions. It plays only when it is asked, and only until it has the answer.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mtsac.acting.rollout import record_episode
from mtsac.datasets.observation_keys import measurements
from mtsac.envs.env import layers
from mtsac.envs.pool import EnvPool
from mtsac.extensions import plugins
from mtsac.records.episode import Episode
from mtsac.records.scores import Start
from mtsac.spaces.task_spaces import Spaces

_BUDGET = 1000  # steps
_BUDGET_WITH_IMAGES = 200
_RESETS = 8
_MOST_EXAMPLES = 2000  # of the dataset's steps, which the trial's policies follow


class Played(NamedTuple):
    """One episode of a trial."""

    measurements: np.ndarray
    rewards: np.ndarray
    success_flags: np.ndarray | None
    terminated: bool


class Trial:
    """Answers questions about one simulated task. `examples` are episodes of the dataset, in the task's shapes."""

    def __init__(self, pool: EnvPool, task: int, spaces: Spaces, examples: Sequence[Episode]) -> None:
        self._pool, self._task, self._spaces = pool, task, spaces
        self._name = pool.config.task_names[task]
        self._rng = np.random.default_rng(0)
        self._played: list[Played] = []
        self._steps_left = _BUDGET_WITH_IMAGES if spaces.images else _BUDGET
        self._episode_steps = min(2 * max(map(len, examples)) + 10, self._steps_left // 2)
        measured = [measurements(episode.observations, spaces) for episode in examples]
        self._example_move = _mean_move(measured)
        seen = np.concatenate([rows[:-1] for rows in measured])
        taken = np.concatenate([episode.actions for episode in examples])
        every = -(-len(seen) // _MOST_EXAMPLES)
        self._seen, self._taken = seen[::every], taken[::every]

    @functools.cached_property
    def rates(self) -> list[float]:
        """The steps a second that the task states in any of the usual places."""
        with plugins.blamed(f"task '{self._name}' failed"):
            env = self._pool.suite_of[self._task].build(self._pool.config.tasks[self._task])
            try:
                return _stated_rates(env)
            finally:
                env.close()

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The measurements in the first observations of a few episodes."""
        with plugins.blamed(f"task '{self._name}' failed"):
            env = self._pool.take(self._task)
            first = np.array([np.array(env.reset(self._new_start())) for _ in range(_RESETS)])
            self._pool.give_back(self._task, env)
        return measurements(first, self._spaces)

    @functools.cached_property
    def measurements(self) -> np.ndarray:
        """The measurements of all starts, and of all steps of the trial."""
        return np.concatenate([self.starts, *(played.measurements for played in self._episodes())])

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        return np.concatenate([[], *(played.rewards for played in self._episodes())])

    @functools.cached_property
    def terminates(self) -> bool:
        """Whether the task has ended any episode of the trial by itself."""
        return any(played.terminated for played in self._episodes())

    def ends_at_success(self, idle_reward: float | None) -> bool | None:
        """Return whether the task ends at its first success, or None if the trial reaches no success."""
        for played in self._episodes():
            flags = played.success_flags
            if flags is None and idle_reward in (0, -1) and np.isin(played.rewards - idle_reward, (0, 1)).all():
                flags = played.rewards > idle_reward
            if flags is not None and flags[:-1].any():
                return False
            if flags is not None and flags[-1] and played.terminated:
                return True
        return None

    def moves_less_than_examples(self) -> bool:
        """Return whether the examples' actions move the task far less than the examples show."""
        played = [played.measurements for played in self._episodes()]
        return bool(played) and 3 * _mean_move(played) < self._example_move

    def times_out(self, limit: int) -> bool:
        """Return whether an episode is seen to reach the time limit without terminating."""
        played = self._play(self._follow_nearest, limit) if limit <= 2 * _BUDGET else None
        return played is not None and len(played.rewards) == limit and not played.terminated

    def _episodes(self) -> Iterator[Played]:
        """Yield the episodes that have been played, and then play more until the budget is spent."""
        policies = self._follow_nearest, self._follow_fitted, self._follow_fitted, self._act_at_random
        for number in itertools.count():
            while number == len(self._played) and self._steps_left > 0:
                played = self._play(policies[number % len(policies)], self._episode_steps)
                self._steps_left -= max(len(played.rewards), 10) if played else self._episode_steps
                self._played += [played] if played else []
            if number == len(self._played):
                return
            yield self._played[number]

    def _play(self, policy: Callable[[np.ndarray], np.ndarray], max_steps: int) -> Played | None:
        tree, dtype = self._spaces.action_tree, self._spaces.tasks[0].dtype

        def act(observation: np.ndarray) -> Any:
            action = policy(measurements(observation[None], self._spaces)[0]).clip(tree.low, tree.high)
            return np.where(tree.is_choice, action.round(), action).astype(dtype).reshape(tree.flat_shape)[()]

        with plugins.blamed(f"task '{self._name}' failed"):
            env = self._pool.take(self._task)
            recorded = record_episode(env, act, self._name, self._new_start(), max_steps)
            self._pool.give_back(self._task, env)
        if recorded is None:
            return None
        episode = recorded.episode
        flags = None if episode.success is None else np.array(list(map(bool, recorded.success_flags)))
        return Played(measurements(episode.observations, self._spaces), episode.rewards, flags, episode.terminated)

    def _new_start(self) -> Start:
        return Start(self._pool.config.start_seed, self._pool.suite_of[self._task].training_goal(self._rng))

    def _follow_nearest(self, seen: np.ndarray) -> np.ndarray:
        """Take the action of the dataset's most similar step."""
        distances = np.square((self._seen - seen) / self._scale).sum(1)
        return np.asarray(self._taken[distances.argmin()])

    def _follow_fitted(self, seen: np.ndarray) -> np.ndarray:
        """Take the action of a linear policy that is fitted to the dataset, with some noise."""
        noise = 0.2 * self._taken.std(0) * self._rng.normal(size=self._taken.shape[1])
        return np.asarray(np.clip(np.append(seen, 1) @ self._weights + noise, self._taken.min(0), self._taken.max(0)))

    def _act_at_random(self, seen: np.ndarray) -> np.ndarray:
        return np.asarray(self._taken[self._rng.integers(len(self._taken))])

    @functools.cached_property
    def _scale(self) -> np.ndarray:
        return np.asarray(self._seen.std(0) + 1e-3)

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        inputs = np.column_stack([self._seen, np.ones(len(self._seen))])
        return np.asarray(np.linalg.lstsq(inputs, self._taken, rcond=1e-4)[0])


def _mean_move(episodes: Sequence[np.ndarray]) -> float:
    """Return the mean distance between consecutive measurements."""
    return float(np.concatenate([np.linalg.norm(np.diff(rows, axis=0), axis=1) for rows in episodes]).mean())


def _stated_rates(env: Any) -> list[float]:
    """Read Gymnasium's `render_fps`, MuJoCo's `dt`, robosuite's `control_freq` and their like, from every wrapper."""
    rates: list[Any] = []
    for layer in layers(env):
        periods = [getattr(layer, name, None) for name in ("dt", "step_dt", "control_dt")]
        rates += [1 / period for period in periods if isinstance(period, float) and period > 0]
        rates += [getattr(layer, "control_freq", None), (getattr(layer, "metadata", None) or {}).get("render_fps")]
    return list(dict.fromkeys(float(rate) for rate in rates if isinstance(rate, int | float) and rate > 0))
