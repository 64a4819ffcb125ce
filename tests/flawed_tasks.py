"""Tasks with the flaws that keep a policy from learning, and their healthy kin. Importing this registers them."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict


class Cart(gymnasium.Env):
    """A cart that is pushed towards 0, and keeps its speed. `flaw` says what is wrong with it."""

    action_space = Box(-1, 1, (1,), np.float32)
    LENGTH = 40
    episodes_of_all = 0  # of every cart in this process, including those that are scored

    def __init__(self, flaw=None):
        self.flaw, self.episodes = flaw, 0
        keys = ["position"] if flaw == "no speed" else ["position", "speed"]
        self.observation_space = Dict({key: Box(-np.inf, np.inf, (1,), np.float64) for key in keys})
        if flaw == "horizon":
            self.horizon = self.LENGTH

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.speed = self.np_random.uniform(-1, 1, 2)
        self.steps = 0
        self.episodes += 1
        Cart.episodes_of_all += 1
        return self.observe(), {}

    def observe(self):
        values = {"position": 0.0 if self.flaw == "frozen" else self.position, "speed": self.speed}
        return {key: np.array([values[key]]) for key in self.observation_space}

    def step(self, action):
        self.speed += 0.2 * float(action[0])
        self.position += 0.02 * self.speed
        self.steps += 1
        reward = {
            "no reward": 0.0,
            "frozen": self.position * float(action[0]),
            "weak motor": 0.01 * float(action[0]),
            "wearing out": -0.1 * self.episodes,
            "all wearing out": -0.1 * Cart.episodes_of_all,
        }.get(self.flaw, -abs(self.position + 0.3 * self.speed))
        is_over, says_terminated = self.steps == self.LENGTH, self.flaw in ("terminated", "horizon")
        return self.observe(), reward, is_over and says_terminated, is_over and not says_terminated, {}


class Finish(gymnasium.Env):
    """Pays more the nearer it is to a goal, and ends there with a success. Waiting before the goal earns the most."""

    observation_space = Box(-np.inf, np.inf, (1,), np.float64)
    action_space = Box(-0.25, 0.25, (1,), np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0, 0.5, 1)
        return self.position.copy(), {}

    def step(self, action):
        self.position = np.clip(self.position + action, 0, 1)
        success = bool(self.position[0] >= 1)
        return self.position.copy(), float(self.position[0]), success, False, {"success": success}


gymnasium.register("Cart-v0", Cart)
gymnasium.register("Finish-v0", Finish, max_episode_steps=30)
