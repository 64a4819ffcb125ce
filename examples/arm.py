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
        self.due = time.monotonic()
        return self.observe(self.env.reset()[0])

    def observe(self, state):
        """The cube as seen from the hand, and no joints: the less there is to tell apart, the fewer steps it takes."""
        gripper, hand = state["agent_pos"][-4], state["agent_pos"][-3:]
        self.observation = {"hand": hand, "gripper": gripper, "to_cube": state["environment_state"] - hand}
        return self.observation

    def step(self, action):
        """Moves in x, y and z, and closes the gripper. Returns what it sees, success, and whether it is over."""
        command = np.concatenate([METRES_A_STEP * action[:3], np.zeros(3), action[3:]])
        state, _, ended, _, info = self.env.step(command)
        self.due += self.seconds_a_step
        time.sleep(max(self.due - time.monotonic(), 0))
        return self.observe(state), bool(info["succeed"]), ended

    def scripted_action(self, noise=0.1):
        """Goes above the cube, then down, grips, and lifts."""
        to_cube, has_closed = self.observation["to_cube"], self.observation["gripper"] > 128
        aside, distance = np.linalg.norm(to_cube[:2]), np.linalg.norm(to_cube)
        if distance < 0.025 and has_closed:
            action = np.array([0, 0, 1, 1])
        else:
            way = to_cube + np.array([0, 0, 0.06 if aside > 0.025 else 0])
            action = np.append(0.6 * way / METRES_A_STEP, 1 if distance < 0.015 else -1)
        return np.clip(action.clip(-1, 1) + noise * np.random.normal(size=4), -1, 1)
