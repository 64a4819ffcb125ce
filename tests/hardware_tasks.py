"""Tiny tasks with the traits of real hardware, and controllers for them. Importing this registers the tasks."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

ACTION_SPACES = {
    "dict": lambda: Dict({"move": Box(0, 4, (2,)), "grip": Discrete(3, start=1)}, sort_keys=False),
    "tuple": lambda: Tuple([Discrete(3, start=1), Box(0, 4, (2,))]),
    "multi_discrete": lambda: MultiDiscrete([3, 5]),
    "multi_binary": lambda: MultiBinary(8),
}


class Recall(gymnasium.Env):
    """Shows a cue for one step. Two steps later, it pays for an action that equals the cue."""

    observation_space = Box(-1, 1, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.choice([-0.6, 0.6]), 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.steps += 1
        reward = 1 - abs(action[0] - self.cue) if self.steps == 3 else 0
        return np.float32([0, self.steps / 3]), float(reward), self.steps == 3, False, {}


class Drift(gymnasium.Env):
    """Gives random observations. At its third step, somebody executes the action 3."""

    observation_space = Dict({"joints": Box(-9, 9, (2,)), "camera": Box(0, 255, (16, 16, 3), np.uint8)})
    action_space = Box(0, 4, (1,))

    def __init__(self, helped=True):
        self.helped = helped

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        camera = self.np_random.integers(0, 256, (16, 16, 3), np.uint8)
        return {"joints": self.np_random.normal(size=2).astype("f"), "camera": camera}

    def step(self, action):
        self.steps += 1
        info = {"intervene_action": np.float32([3])} if self.steps == 3 and self.helped else {}
        return self.observe(), 1.0, False, self.steps == 30, info


class Switchboard(gymnasium.Env):
    """Shows a side, and pays for the right action on that side one step later. The middle option is the worst."""

    observation_space = Box(-9, 9, (2,))

    def __init__(self, kind="dict", helped=False):
        self.kind, self.helped, self.action_space = kind, helped, ACTION_SPACES[kind]()

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.earned = int(self.np_random.integers(2)), None
        return np.float32([self.side, 0]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.earned is not None:
            return np.float32([self.side, 0]), self.earned, True, False, {"success": self.earned > 0.8}
        best = best_action(self.kind, self.side)
        self.earned = 1 - miss(self.kind, best if self.helped else action, best)
        return (
            np.float32([self.side, 1 + self.earned]),
            0.0,
            False,
            False,
            {"intervene_action": best} if self.helped else {},
        )


def best_action(kind, side):
    move, grip = np.float32([1 + 2 * side, 3 - side]), 1 + 2 * side
    return {
        "dict": {"move": move, "grip": grip},
        "tuple": (grip, move),
        "multi_discrete": np.array([2 * side, 4 - 4 * side]),
        "multi_binary": np.int8([side, 1 - side] * 4),
    }[kind]


def miss(kind, action, best):
    """Return how far an action is from the best, from 0 to 1. Options next to the best one earn the least."""
    if kind == "multi_binary":
        return float(np.mean(action != best))
    if kind == "multi_discrete":
        return float(np.mean(np.where(action == best, 0, 1 / np.maximum(abs(action - best), 1))))
    grip, move = ("grip", "move") if kind == "dict" else (0, 1)
    return {0: 0, 1: 0.5, 2: 0.3}[abs(action[grip] - best[grip])] + float(abs(action[move] - best[move]).mean()) / 6


class Aim(gymnasium.Env):
    """Pays a step later for an action near the goal. Its actions run from 0 to 4."""

    observation_space = Dict({"goal": Box(0, 4, (1,)), "miss": Box(-9, 9, (1,))})
    action_space = Box(0, 4, (1,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.miss = self.np_random.uniform(1.5, 2.5, 1).astype("f"), None
        return {"goal": self.goal, "miss": np.float32([-1])}, {}

    def step(self, action):
        is_last = self.miss is not None
        self.miss = self.miss if is_last else abs(action - self.goal)
        reward = 1 - float(self.miss[0]) if is_last else 0.0
        return {"goal": self.goal, "miss": self.miss}, reward, is_last, False, {"success": is_last and reward > 0.8}


for kind in (Recall, Drift, Switchboard, Aim):
    gymnasium.register(f"{kind.__name__}-v0", kind)


def too_high(observation):
    return observation["goal"] + 0.4


def far_too_high(observation):
    return observation["goal"] + 1.4


def wrong_grip(observation):
    return best_action("dict", int(observation[0])) | {"grip": 1}


def wrong_shape(observation):
    return np.zeros(3)


class Counter:
    """A controller with a memory: it acts 1 at an episode's first decision, and 2 at its second."""

    def __init__(self):
        self.resets = self.calls = 0

    def reset(self):
        self.resets += 1
        self.decisions = 0

    def __call__(self, observation):
        self.calls += 1
        self.decisions += 1
        return [self.decisions]


counter = Counter()
