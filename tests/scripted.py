"""One scripted episode, and a policy that is known, for the test that every source gives the same rows."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

STEPS, HELPED_STEP, CORRECTION, ACTION = 7, 1, 4.0, 1.0


class Scripted(gymnasium.Env):
    """Shows its step in a number and in an image, and pays its step. Somebody takes over once. Its time runs out."""

    observation_space = Dict({"camera": Box(0, 255, (8, 8, 3), np.uint8), "count": Box(0, 99, (1,))})
    action_space = Box(0, 4, (1,))

    def reset(self, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def observe(self):
        return {"camera": np.full((8, 8, 3), 10 * self.steps, np.uint8), "count": np.float32([self.steps])}

    def step(self, action):
        info = {"intervene_action": np.float32([CORRECTION]) if self.steps == HELPED_STEP else None}
        self.steps += 1
        return self.observe(), float(self.steps), False, False, info


class Constant(torch.nn.Module):
    """An actor that always gives ACTION, with the least noise that there can be."""

    def __init__(self, inputs, outputs, tasks):
        super().__init__()
        self.unused = torch.nn.Linear(inputs, outputs)

    def forward(self, features, task):
        return 0 * self.unused(features) + torch.tensor([np.arctanh(ACTION / 2 - 1), -99], dtype=torch.float32)


class Reordered(gymnasium.Env):
    """Pays for acting as `goal` minus `hand`, and declares those in the order of `keys`."""

    action_space = Box(-1, 1, (1,))
    keys = "hand", "goal"

    def __init__(self, keys=None):
        self.observation_space = Dict([(key, Box(-1, 1, (1,))) for key in keys or self.keys], sort_keys=False)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        hand, goal = self.np_random.uniform(-0.5, 0.5, (2, 1)).astype("f")
        self.seen = {key: goal if key == "goal" else hand for key in self.observation_space}
        self.wanted = (goal - hand).item()
        return self.seen, {}

    def step(self, action):
        return self.seen, -abs(action.item() - self.wanted), True, False, {}


gymnasium.register("Scripted-v0", Scripted, max_episode_steps=STEPS)
gymnasium.register("Reordered-v0", Reordered, max_episode_steps=1)
