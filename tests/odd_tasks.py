"""Tasks with the quirks that users' own tasks have. Importing this module registers them."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

from toys import Target


class Meddling(Target):
    """Changes what it was given, and the state of its process."""

    def __init__(self, settings):
        super().__init__(goal=settings.pop("goal"))
        argparse.ArgumentParser().parse_args()
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        os.chdir("/")

    def step(self, action):
        result = super().step(action)
        action[:] = 99
        return result


class InUnits(Target):
    """Multiplies its rewards and its observations by the given factors."""

    def __init__(self, rewards=1.0, observations=(1.0, 1.0), **kwargs):
        super().__init__(**kwargs)
        self.rewards, self.observations = rewards, np.float32(observations)

    def observe(self):
        return super().observe() * self.observations

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.rewards * reward, *rest


class Quirky(Target):
    """Has the one fault or oddity that `quirk` names."""

    owner = None

    def __init__(self, quirk, **kwargs):
        super().__init__(**kwargs)
        self.quirk = quirk
        if quirk == "exits":
            sys.exit(1)

    def reset(self, seed=None, options=None):
        observation, info = super().reset(seed=0 if self.quirk == "ignores its seed" else seed)
        match self.quirk:
            case "int32 seed":
                np.int32(seed)
            case "old reset":
                return observation
            case "bad start" if seed == 1:
                raise ValueError("no valid start state")
            case "owns its class":
                Quirky.owner = self
            case "global stream":
                observation = np.random.uniform(0, 2, 2).astype("f")
            case "curriculum":
                self.goal += 0.01
            case "shares a world":
                WORLD[:] = [seed, self]
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        match self.quirk:
            case "old step":
                return observation, reward, truncated, info
            case "owns its class":
                assert Quirky.owner is self
            case "shares a world":
                return observation, reward + WORLD[0] % 7, terminated, truncated, {"own": WORLD[1] is self}
        return observation, reward, terminated, truncated, info


WORLD = []  # shared by all instances that have the quirk "shares a world"


class OwnsASimulator(Target):
    """Starts a child process, and keeps a marker file until it is closed."""

    def __init__(self, folder, **kwargs):
        super().__init__(**kwargs)
        self.simulator = subprocess.Popen(
            ["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.mark = Path(folder, f"open-{self.simulator.pid}")
        self.mark.touch()

    def close(self):
        self.simulator.send_signal(signal.SIGKILL)
        self.simulator.wait()
        self.mark.unlink()


class Licensed(Target):
    """Can be made only with a secret token."""

    def __init__(self, token, model):
        super().__init__()
        assert Path(model).read_text() == token


class Reach(gymnasium.Env):
    """A point goes to a goal, which is observed in its own `unit`. With `offset`, both are far from zero."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, unit=1.0, offset=0.0, bound=1.0, clips=True, solvable=True, rare_flag=False):
        self.unit, self.offset, self.clips, self.solvable, self.rare_flag = unit, offset, clips, solvable, rare_flag
        self.action_space = Box(-bound, bound, (1,))

    def observe(self):
        return np.array([self.at, self.goal * self.unit]) + self.offset

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.at, self.goal = 0.0, self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.at += 0.3 * float(action.clip(-1, 1)[0] if self.clips else action[0])
        success = self.solvable and abs(self.at - self.goal) < 0.1
        info = {"is_success": success} if success or not self.rare_flag else {}
        return self.observe(), -abs(self.at - self.goal), False, False, info


class OwnNormalizer(gymnasium.ObservationWrapper):
    mean, count = 0.0, 0

    def observation(self, observation):
        self.count += 1
        self.mean = self.mean + (observation - self.mean) / self.count
        return observation - self.mean


def scaled_and_clipped(**kwargs):
    """Normalise and clip the observations and the rewards, as many PPO scripts do."""
    env = gymnasium.wrappers.NormalizeObservation(Reach(**kwargs))
    env = gymnasium.wrappers.TransformObservation(env, lambda seen: seen.clip(-10, 10), env.observation_space)
    return gymnasium.wrappers.ClipReward(gymnasium.wrappers.NormalizeReward(env), -0.6, 0.6)


gymnasium.register("OddReach-v0", Reach, max_episode_steps=20)
gymnasium.register("Scaled-v0", scaled_and_clipped, max_episode_steps=20)
for kind in (Licensed, Meddling, InUnits, Quirky, OwnsASimulator):
    gymnasium.register(f"{kind.__name__}-v0", kind)
gymnasium.register("Long-v0", Target, max_episode_steps=2100, kwargs={"length": 10**6})


def odd(kind, name="a", **kwargs):
    return {"name": name, "gym": f"odd_tasks:{kind}-v0", "kwargs": kwargs}
