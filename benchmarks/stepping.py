"""Times one MT10 step on one core, in 160-step episodes of random actions. Resets count, and no action is held."""

import argparse
import importlib.util
import itertools
from typing import Any

import mujoco
import numpy as np

from benchmarks import measuring
from benchmarks.measuring import Contender
from mtsac.envs.metaworld import lean
from mtsac.envs.metaworld.env import MetaWorldEnv
from mtsac.envs.metaworld.names import GOALS, MT10
from mtsac.records.scores import Start
from mtsac.settings.schema import MetaWorldSettings

EPISODE_STEPS = 160
POOL_SIZE = 8
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (EPISODE_STEPS, 4)).astype(np.float32)


@measuring.on_core(0)
def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    contenders = {"lean": _lean(), "stock": _stock(), "physics": _physics()}
    if importlib.util.find_spec("envpool"):
        contenders["envpool"] = _envpool()
    else:
        measuring.tell("EnvPool is left out. For it: ./run setup peers")
    times = measuring.interleave(contenders, arguments.rounds)
    return {
        "microseconds_per_step": measuring.medians(times, 1e6),
        "vs_stock": measuring.ratio(times, "stock", "lean"),
        "vs_envpool": measuring.ratio(times, "envpool", "lean"),
        "over_physics": measuring.ratio(times, "lean", "physics"),
    }


def _lean() -> Contender:
    """Step the lean environments that training uses."""
    envs = [MetaWorldEnv(name, MT10, MetaWorldSettings()) for name in MT10]
    goals = itertools.cycle(range(GOALS))
    for env, goal in itertools.product(envs, range(GOALS)):  # fill the reset caches, as a run's first minute does
        env.reset(Start(0, goal))

    def episodes() -> int:
        goal = next(goals)
        for env in envs:
            env.reset(Start(0, goal))
            for action in ACTIONS:
                env.step(action)
        return len(envs) * EPISODE_STEPS

    return episodes


def _stock() -> Contender:
    """Step Meta-World's own environments."""
    envs = {name: lean.build(name, lean=False) for name in MT10}
    goals = itertools.cycle(range(GOALS))

    def episodes() -> int:
        goal = next(goals)
        for name, env in envs.items():
            lean.reset_to(env, lean.goals(MT10, name, 0, True)[goal])
            for action in ACTIONS:
                env.step(action)
        return len(envs) * EPISODE_STEPS

    return episodes


def _physics() -> Contender:
    """Run only MuJoCo, on recorded controls. With no observation, reward or reset, this is the least possible time."""
    full_state = mujoco.mjtState.mjSTATE_INTEGRATION
    recordings = []
    for name in MT10:
        env = lean.build(name, lean=False)
        lean.reset_to(env, lean.goals(MT10, name, 0, True)[0])
        start = np.empty(mujoco.mj_stateSize(env.model, full_state))
        mujoco.mj_getState(env.model, env.data, start, full_state)
        controls = []
        for action in ACTIONS:
            env.step(action)
            controls.append((env.data.mocap_pos.copy(), env.data.ctrl.copy()))
        recordings.append((env.model, env.data, env.frame_skip, start, controls))

    def episodes() -> int:
        for model, data, frame_skip, start, controls in recordings:
            mujoco.mj_setState(model, data, start, full_state)
            hand, gripper = data.mocap_pos, data.ctrl
            for hand_position, gripper_control in controls:
                hand[:] = hand_position
                gripper[:] = gripper_control
                mujoco.mj_step(model, data, frame_skip)
                mujoco.mj_forward(model, data)
        return len(recordings) * EPISODE_STEPS

    return episodes


def _envpool() -> Contender:
    """Step EnvPool's C++ version of the tasks, on one thread."""
    import envpool

    ids = ["MetaWorld/" + name.removesuffix("-v3").title().replace("-", "") + "-v3" for name in MT10]
    pools = [envpool.make_gymnasium(name, num_envs=POOL_SIZE, num_threads=1) for name in ids]
    batches = np.repeat(ACTIONS[:, None], POOL_SIZE, axis=1)

    def episodes() -> int:
        for pool in pools:
            pool.reset()
            for batch in batches:
                pool.step(batch)
        return len(pools) * POOL_SIZE * EPISODE_STEPS

    return episodes


if __name__ == "__main__":
    measuring.main(measuring.parser("stepping", __doc__, rounds=9), measure)
