"""Draws Meta-World's official goals, and resets an environment to one of them.

A goal here is Meta-World's `rand_vec`: the start positions of the objects, and the target position.
"""

import functools
import pickle
from typing import Any

import numpy as np
from metaworld.types import Task
from numpy.typing import NDArray

from mtsac.envs.env import HEARTBEAT
from mtsac.envs.metaworld.lean.sawyer import build
from mtsac.envs.metaworld.names import GOALS


def goals(names: tuple[str, ...], name: str, seed: int, lean: bool) -> NDArray[np.float64]:
    """Return the goals that a benchmark of the tasks `names` draws for the task `name`, one in each row.

    One random generator serves the tasks in order, so a task's goals depend on the tasks before it.
    """
    return _draw_goals(names[: names.index(name) + 1], seed, lean)[0]


def reset_to(env: Any, goal: NDArray[np.float64]) -> NDArray[np.float64]:
    """Start an episode with this goal, and return its first observation."""
    # `set_task` takes only a pickle. It is safe to load, since it is made here from floats.
    data = {"rand_vec": goal.copy(), "env_cls": object, "partially_observable": False}
    env.set_task(Task(env_name="", data=pickle.dumps(data)))
    return np.asarray(env.reset()[0])


def goal_marks(env: Any) -> list[tuple[str, Any]]:
    """List the name and the position of each site that marks the goal in an image."""
    return list(env._target_site_config)


@functools.cache
def _draw_goals(names: tuple[str, ...], seed: int, lean: bool) -> tuple[NDArray[np.float64], Any]:
    """Return the goals of the last task in `names`, and the random generator's state after drawing them."""
    generator = np.random.RandomState(seed)  # the same kind as numpy's global generator, which Meta-World uses
    if len(names) > 1:
        generator.set_state(_draw_goals(names[:-1], seed, lean)[1])
    env = build(names[-1], lean)
    # Make each reset draw a new goal from our generator.
    env._freeze_rand_vec = False
    env._set_task_called = True
    env.seeded_rand_vec = True
    env.np_random = generator
    vectors = []
    for _ in range(GOALS):
        if lean:
            env.reset_unsettled()
        else:
            env.reset()
        vectors.append(env._last_rand_vec)
        HEARTBEAT.get()()  # on stock Meta-World, drawing the goals of many tasks takes a minute
    env.close()
    return np.array(vectors), generator.get_state()
