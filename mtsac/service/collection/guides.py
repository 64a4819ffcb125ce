"""Exploring a failing task with the skills of solved ones.

Random actions all but never grasp and lift an object, but the policy of another task that lifts objects does. What it
does goes into replay as the failing task's own experience, with that task's rewards.
"""

from collections.abc import Sequence

import numpy as np

from mtsac.core.settings import TrainSettings
from mtsac.service.collection.pacing import TaskTally
from mtsac.wire.messages import Guide


def draw_guide(
    task: int, tallies: Sequence[TaskTally], settings: TrainSettings, rng: np.random.Generator
) -> Guide | None:
    """For one episode of `task`. Each other task is the guide in proportion to its training success."""
    skill = np.array([tally.success or 0.0 for tally in tallies])
    need, skill[task] = 1 - skill[task], 0.0
    if rng.random() >= settings.guided_share * need * min(skill.sum(), 1.0):
        return None
    length = tallies[task].length
    # Half of the guides open the episode. The others carry on from where the task's own policy has got to.
    start = rng.choice([0.0, rng.uniform(0, 0.75)])
    stop = start + rng.uniform(0.125, 0.75)
    return Guide(int(rng.choice(len(skill), p=skill / skill.sum())), round(start * length), round(stop * length))
