"""What stands in for hardware in robot.py: gym-hil's Panda at 10 Hz, and a script in place of a person's joystick."""

import atexit
import os
import time

import numpy as np

os.environ.setdefault("MUJOCO_GL", "egl")  # gym-hil opens a renderer even where it draws nothing
os.environ.setdefault("PYNPUT_BACKEND", "dummy")
from gym_hil.envs import PandaPickCubeGymEnv

METRES_A_STEP = 0.025


class Arm:
    def __init__(self, seconds_a_step=0.1):
        self.env, self.seconds_a_step = PandaPickCubeGymEnv(random_block_position=True), seconds_a_step
        atexit.register(self.env.close)

    def reset(self):
        self.observation, self.due = self.env.reset()[0], time.monotonic()
        return self.observation

    def step(self, action):
        """Moves in x, y and z, and closes the gripper. Returns what it sees, success, and whether it is over."""
        command = np.concatenate([METRES_A_STEP * action[:3], np.zeros(3), action[3:]])
        self.observation, _, ended, _, info = self.env.step(command)
        self.due += self.seconds_a_step
        time.sleep(max(self.due - time.monotonic(), 0))
        return self.observation, bool(info["succeed"]), ended

    def scripted_action(self, noise=0.1):
        """Goes above the cube, then down, grips, and lifts."""
        hand, cube = self.observation["agent_pos"][-3:], self.observation["environment_state"]
        aside, distance = np.linalg.norm((cube - hand)[:2]), np.linalg.norm(cube - hand)
        has_closed = self.observation["agent_pos"][-4] > 128
        if distance < 0.025 and has_closed:
            action = np.array([0, 0, 1, 1])
        else:
            target = cube + np.array([0, 0, 0.06 if aside > 0.025 else 0])
            action = np.append(0.6 * (target - hand) / METRES_A_STEP, 1 if distance < 0.015 else -1)
        return np.clip(action.clip(-1, 1) + noise * np.random.normal(size=4), -1, 1)
