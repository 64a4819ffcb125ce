"""Batched simulators whose every step can be told from its numbers."""

import functools

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import mtsac
from toys import Target


class Counter(gymnasium.Env):
    """Observes (member, episode, step), and pays 100 more than the step. Even episodes end in a fall, and succeed."""

    action_space = Box(-1, 1, (1,))

    def __init__(self, member, by_parts=False, breaks=False, helped=False, succeeds=True):
        self.member, self.episode, self.by_parts, self.breaks = member, -1, by_parts, breaks
        self.helped, self.succeeds = helped and member < 2, succeeds
        whole = Box(-np.inf, np.inf, (3,))
        self.observation_space = Dict(a=Box(-np.inf, np.inf, (2,)), b=Box(-np.inf, np.inf, (1,))) if by_parts else whole

    def reset(self, seed=None, options=None):
        self.episode, self.steps = 0 if seed is not None else self.episode + 1, 0
        return self.observe(), {"success": False}

    def observe(self):
        seen = np.float32([self.member, self.episode, self.steps])
        return {"a": seen[:2], "b": seen[2:]} if self.by_parts else seen

    def step(self, action):
        self.steps += 1
        over, falls = self.steps == 2 + self.member, self.episode % 2 == 0
        reward = np.nan if self.breaks and (self.member, self.steps) == (1, 2) else 100.0 + self.steps
        info = {"intervene_action": np.float32([0.25])} if self.helped and self.steps == 2 else {}
        return (
            self.observe(),
            reward,
            over and falls,
            over and not falls,
            info | {"success": over and falls and self.succeeds, "age": 1.0},
        )


class Secretive(VectorWrapper):
    """Gives no last observation and, like Isaac Lab, may state no mode."""

    def __init__(self, env, states_mode):
        super().__init__(env)
        self.metadata = dict(env.metadata) if states_mode else {}

    def step(self, actions):
        *rest, info = self.env.step(actions)
        return *rest, {key: value for key, value in info.items() if "final_obs" not in key}


class InTorch(VectorWrapper):
    """As ManiSkill: tensors only, and the last observations as a whole batch."""

    def __init__(self, env, device):
        super().__init__(env)
        self.tensor = functools.partial(torch.tensor, device=device)

    def reset(self, seed=None, options=None):
        observations, info = self.env.reset(seed=seed, options=options)
        return self.tensor(observations), info

    def step(self, actions):
        assert actions.device == self.tensor(0).device
        *arrays, info = self.env.step(actions.cpu().numpy())
        if "final_obs" in info:
            last = [np.zeros(3, "f") if one is None else one for one in info.pop("final_obs")]
            info["final_observation"] = self.tensor(np.array(last))
        return *map(self.tensor, arrays), info | {"success": self.tensor(info["success"])}


def counters(mode="NextStep", members=3, last="given", device=None, first=0, **kwargs):
    makers = [lambda member=member: Counter(member, **kwargs) for member in range(first, first + members)]
    env = SyncVectorEnv(makers, copy=False, autoreset_mode=mode)
    return InTorch(env, device) if device else env if last == "given" else Secretive(env, last == "hidden")


def targets(scaled=False, hides_last=False):
    wrap = gymnasium.wrappers.NormalizeObservation if scaled else lambda env: env
    makers = [lambda: wrap(gymnasium.wrappers.TimeLimit(Target(flag="success"), 10))] * 4
    return Secretive(SyncVectorEnv(makers, autoreset_mode="SameStep"), True) if hides_last else SyncVectorEnv(makers)


class SeededOnce(VectorWrapper):
    """As EnvPool: it takes a seed only when it is made."""

    def __init__(self, **kwargs):
        super().__init__(targets())
        self.env.reset(seed=kwargs.get("seed", 42))

    def reset(self, seed=None, options=None):
        return self.env.reset()


class Unseeded(VectorWrapper):
    def __init__(self):
        super().__init__(targets())

    def reset(self, seed=None, options=None):
        return self.env.reset()


class Mixed(gymnasium.Env):
    action_space = Discrete(2, start=3)
    observation_space = Dict(
        camera=Box(0, 255, (8, 8, 3), np.uint8),
        gear=Discrete(3, start=1),
        lamps=MultiDiscrete([2, 3]),
        speed=Box(-1, 1, (2, 2)),
    )

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        return self.observation_space.sample(), 1.0, False, True, {}


class Batches(mtsac.Suite):
    def make(self, name):
        return counters()


def mixed():
    return SyncVectorEnv([Mixed] * 3)


class Listing(gymnasium.vector.VectorWrapper):
    """Gives `final_obs` and `final_info` as lists, with None for the sub-environments that go on."""

    def step(self, actions):
        *rest, info = self.env.step(actions)
        if final := info.get("final_info"):
            keys, ended = [key for key in final if not key.startswith("_")], info["_final_info"]
            own = [{key: final[key][index] for key in keys if final[f"_{key}"][index]} for index in range(len(ended))]
            info |= {"final_obs": list(info["final_obs"]), "final_info": list(np.where(ended, own, None))}
        return *rest, info


def listing():
    return Listing(counters("SameStep"))
