"""Meta-World's official goals, and how an environment is set to one."""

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
    """The goals of task `name` in the list `names`. One random stream serves the list, in order."""
    return _draw(names[: names.index(name) + 1], seed, lean)[0]


def reset_to(env: Any, goal: NDArray[np.float64]) -> NDArray[np.float64]:
    # `set_task` takes only a pickle. This one is made here, from floats.
    data = {"rand_vec": goal.copy(), "env_cls": object, "partially_observable": False}
    env.set_task(Task(env_name="", data=pickle.dumps(data)))
    return np.asarray(env.reset()[0])


def goal_marks(env: Any) -> list[tuple[str, Any]]:
    """The sites that show the goal, and their places."""
    return list(env._target_site_config)


@functools.cache
def _draw(names: tuple[str, ...], seed: int, lean: bool) -> tuple[NDArray[np.float64], Any]:
    """The last task's goals, and the state in which they leave the stream."""
    stream = np.random.RandomState(seed)  # the generator behind the global one that Meta-World draws from
    if len(names) > 1:
        stream.set_state(_draw(names[:-1], seed, lean)[1])
    env = build(names[-1], lean)
    env._freeze_rand_vec, env._set_task_called = False, True
    env.seeded_rand_vec, env.np_random = True, stream
    vectors = []
    for _ in range(GOALS):
        if lean:
            env.reset_unsettled()
        else:
            env.reset()
        vectors.append(env._last_rand_vec)
        HEARTBEAT.get()()  # on stock Meta-World, a long list's goals take a minute
    env.close()
    return np.array(vectors), stream.get_state()
