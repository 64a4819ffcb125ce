"""What stands in for hardware in robot.py: gym-hil's Panda at 10 Hz, and a script in place of a person's joystick."""

import atexit
import os
import time

import numpy as np

os.environ.setdefault("MUJOCO_GL", "egl")  # gym-hil opens a renderer even where it draws nothing
os.environ.setdefault("PYNPUT_BACKEND", "dummy")
import mujoco
from gym_hil.envs import PandaPickCubeGymEnv

METRES_A_STEP = 0.025


class Arm:
    def __init__(self, seconds_a_step=0.1, cameras=False):
        self.env, self.seconds_a_step = PandaPickCubeGymEnv(random_block_position=True), seconds_a_step
        atexit.register(self.env.close)
        self.cameras = Cameras(self.env) if cameras else None

    def reset(self):
        self.due = time.monotonic()
        return self.observe(self.env.reset()[0])

    def observe(self, state):
        """The cube as seen from the hand, and no joints: the less there is to tell apart, the fewer steps it takes."""
        gripper, hand = state["agent_pos"][-4], state["agent_pos"][-3:]
        self.gripper, self.to_cube = gripper, state["environment_state"] - hand
        return {"hand": hand, "gripper": gripper} | (
            self.cameras.frames() if self.cameras else {"to_cube": self.to_cube}
        )

    def step(self, action):
        """Moves in x, y and z, and closes the gripper. Returns what it sees, success, and whether it is over."""
        command = np.concatenate([METRES_A_STEP * action[:3], np.zeros(3), action[3:]])
        state, _, ended, _, info = self.env.step(command)
        self.due += self.seconds_a_step
        time.sleep(max(self.due - time.monotonic(), 0))
        return self.observe(state), bool(info["succeed"]), ended

    def scripted_action(self, noise=0.1):
        """Goes above the cube, then down, grips, and lifts."""
        to_cube, has_closed = self.to_cube, self.gripper > 128
        aside, distance = np.linalg.norm(to_cube[:2]), np.linalg.norm(to_cube)
        if distance < 0.025 and has_closed:
            action = np.array([0, 0, 1, 1])
        else:
            way = to_cube + np.array([0, 0, 0.06 if aside > 0.025 else 0])
            action = np.append(0.6 * way / METRES_A_STEP, 1 if distance < 0.015 else -1)
        return np.clip(action.clip(-1, 1) + noise * np.random.normal(size=4), -1, 1)


class Cameras:
    """gym-hil's two, drawn plainly enough to keep up in software: no shadows, and the arm by its collision shapes."""

    def __init__(self, env, size=64):
        env.model.vis.quality.offsamples = env.model.vis.quality.shadowsize = 0
        self.env, self.renderer, self.shown = env, mujoco.Renderer(env.model, size, size), mujoco.MjvOption()
        self.shown.geomgroup[2:4] = 0, 1
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[flag] = False
        atexit.register(self.renderer.close)

    def frames(self):
        return dict(zip(("front", "wrist"), map(self.frame, self.env.camera_id), strict=True))

    def frame(self, camera):
        self.renderer.update_scene(self.env.data, camera, self.shown)
        return self.renderer.render()
