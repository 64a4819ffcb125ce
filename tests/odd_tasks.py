"""Tasks that behave as users' own do. Importing this registers them."""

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
    def __init__(self, rewards=1.0, observations=(1.0, 1.0), **kwargs):
        super().__init__(**kwargs)
        self.rewards, self.observations = rewards, np.float32(observations)

    def observe(self):
        return super().observe() * self.observations

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.rewards * reward, *rest


class Quirky(Target):
    owner = None

    def __init__(self, quirk, **kwargs):
        super().__init__(**kwargs)
        self.quirk = quirk
        if quirk == "exits":
            sys.exit(1)
        if quirk == "huge bounds":
            self.action_space = Box(-np.finfo(np.float32).max, np.finfo(np.float32).max, (1,))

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


WORLD = []


class OwnsASimulator(Target):
    """Leaves a file for as long as it is open."""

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


for kind in (Meddling, InUnits, Quirky, OwnsASimulator):
    gymnasium.register(f"{kind.__name__}-v0", kind)
gymnasium.register("Long-v0", Target, max_episode_steps=2100, kwargs={"length": 10**6})


def odd(kind, name="a", **kwargs):
    return {"name": name, "gym": f"odd_tasks:{kind}-v0", "kwargs": kwargs}
