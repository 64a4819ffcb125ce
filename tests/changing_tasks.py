"""Tasks for the tests of what a score counts. Importing this registers them."""

from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box


class Point(gymnasium.Env):
    """A point moves by a tenth of each action for five steps, and is paid for being near 0."""

    observation_space, action_space = Box(-9, 9, (1,)), Box(-1, 1, (1,))

    def __init__(self, fixed_start=False, diary=None):
        self.fixed_start, self.diary = fixed_start, diary

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = 0.5 if self.fixed_start else self.np_random.uniform(-1, 1), 0
        if self.diary:
            with open(self.diary, "a") as file:
                print(self.place, file=file)
        return np.float32([self.place]), {}

    def step(self, action):
        self.place, self.steps = self.place + 0.1 * float(action[0]), self.steps + 1
        return np.float32([self.place]), -abs(self.place), False, False, self.info()

    def info(self):
        return {}


class Flagged(Point):
    """Puts a success flag named `key` into every step's info. The flag is true only at the second step."""

    def __init__(self, key="success", value=True, **kwargs):
        super().__init__(**kwargs)
        self.key, self.value = key, value

    def info(self):
        return {self.key: self.value if self.steps == 2 else type(self.value)()}


class Teleoperated(Point):
    """As gym-hil's wrapper: a person takes over at the third step, and the action is reported at every step."""

    def __init__(self, names_the_action=True):
        super().__init__()
        self.names_the_action = names_the_action

    def step(self, action):
        helped = self.steps == 2
        action = np.float32([0.25]) if helped else action
        *step, _ = super().step(action)
        info = {"is_intervention": helped, "succeed": True}
        return *step, info | ({"teleop_action": action} if self.names_the_action else {})


class Curriculum(Point):
    """Always succeeds until the file `harder` exists, and never after that."""

    def __init__(self, harder, noisy=False):
        super().__init__()
        self.harder, self.noisy = Path(harder), noisy

    def reset(self, seed=None, options=None):
        return super().reset(seed=None if self.noisy else seed)

    def info(self):
        return {"success": not self.harder.exists()}


class World:
    place = 0.0

    def step(self, action):
        self.place += 0.1 * float(action[0])


class InOneWorld(Point):
    """Each instance is a new object around the same simulator, and has randomness that no seed sets."""

    def __init__(self, world=World()):  # noqa: B008
        super().__init__()
        self.world = world

    def reset(self, seed=None, options=None):
        self.world.place = np.random.default_rng().uniform()
        return np.float32([self.world.place]), {}

    def step(self, action):
        self.world.step(action)
        return np.float32([self.world.place]), 0.0, False, False, {}


ONE = Point(fixed_start=True)


def batch_of_one_object():
    return gymnasium.vector.SyncVectorEnv([lambda: ONE] * 3)


for kind in (Point, Flagged, Teleoperated, Curriculum, InOneWorld):
    gymnasium.register(f"{kind.__name__}-v0", kind, max_episode_steps=5)
gymnasium.register("One-v0", lambda: ONE, max_episode_steps=5)
