"""Hindsight replay (Andrychowicz et al., 2017): each step again, towards goals that its episode went on to reach."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mtsac.core.experience import Trajectory
from mtsac.suites.goals import Goals

# Of the steps that start and end at their new goal. Where an object is rarely moved, nearly all do, and teach the
# policy to keep away from it. A few are needed, to show what it is worth to have arrived.
_IDLE_SHARE = 0.1


def relabelled(
    episode: Trajectory,
    infos: Sequence[Mapping[str, Any]],
    failed: bool,
    goals: Goals,
    count: int,
    rng: np.random.Generator,
) -> Iterator[Trajectory]:
    """Up to `count` one-step trajectories for each decision. `failed`: its last step was terminal, and no success.

    One counts as solved if its goal was still to be reached.
    """
    length, achieved = len(episode.rewards), episode.features[:, goals.achieved]
    for step, info in enumerate(infos):
        arrived, _ = goals.judge(achieved[step], achieved[step], info)
        for goal in achieved[rng.integers(step + 1, length + 1, count)]:
            before, _ = goals.judge(achieved[step], goal, info)
            reward, terminated = goals.judge(achieved[step + 1], goal, info)
            if min(before, reward) >= arrived and rng.random() >= _IDLE_SHARE:
                continue
            features = episode.features[step : step + 2].copy()
            features[:, goals.desired] = goal
            yield Trajectory(
                episode.task,
                features,
                episode.actions[step : step + 1],
                np.full(1, reward, np.float32),
                terminated or (failed and step == length - 1),
                solved=before < arrived,
            )
