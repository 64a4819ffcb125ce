"""The stand-in for hardware in robot.py: gym-hil's simulated Panda arm at 10 Hz, and a script in place of a person."""

import atexit
import os
import time

import numpy as np

os.environ.setdefault("MUJOCO_GL", "egl")  # gym-hil opens a renderer even where it draws nothing
os.environ.setdefault("PYNPUT_BACKEND", "dummy")  # gym-hil imports a keyboard library, which would need a display
import mujoco
from gym_hil.envs import PandaPickCubeGymEnv

METRES_A_STEP = 0.025  # how far an action of 1 moves the hand


class Arm:
    """An arm that has to lift a cube. An action moves the hand in x, y and z, and opens or closes the gripper."""

    def __init__(self, seconds_a_step=0.1, cameras=False):
        self.env = PandaPickCubeGymEnv(random_block_position=True)
        atexit.register(self.env.close)
        self.seconds_a_step = seconds_a_step
        self.cameras = Cameras(self.env) if cameras else None

    def reset(self):
        """Move the arm to its start and the cube to a random place. Return the first observation."""
        self.period_ends_at = time.monotonic()
        state, _ = self.env.reset()
        return self.observe(state)

    def step(self, action):
        """Execute an action for one control period. Return the observation, success, and whether the episode ended."""
        move, no_rotation, grip = METRES_A_STEP * action[:3], np.zeros(3), action[3:]
        state, _, ended, _, info = self.env.step(np.concatenate([move, no_rotation, grip]))
        self.period_ends_at += self.seconds_a_step
        time.sleep(max(self.period_ends_at - time.monotonic(), 0))
        return self.observe(state), bool(info["succeed"]), ended

    def observe(self, state):
        """Return the hand, the gripper, and either the cameras' images or the cube's position relative to the hand.

        The joints are left out, because a policy learns in fewer steps from fewer numbers.
        """
        hand = state["agent_pos"][-3:]
        self.gripper = state["agent_pos"][-4]  # from 0, open, to 255, closed
        self.to_cube = state["environment_state"] - hand
        cube = self.cameras.frames() if self.cameras else {"to_cube": self.to_cube}
        return {"hand": hand, "gripper": self.gripper} | cube

    def scripted_action(self, noise=0.1):
        """Return what a person with a joystick would do: move above the cube, go down, grip and lift."""
        distance = np.linalg.norm(self.to_cube)
        if distance < 0.025 and self.gripper > 128:
            action = np.array([0, 0, 1, 1])  # lift, with the gripper closed
        else:
            is_beside_cube = np.linalg.norm(self.to_cube[:2]) > 0.025
            to_target = self.to_cube + np.array([0, 0, 0.06 if is_beside_cube else 0])
            grip = 1 if distance < 0.015 else -1
            action = np.append(0.6 * to_target / METRES_A_STEP, grip)
        return np.clip(action.clip(-1, 1) + noise * np.random.normal(size=4), -1, 1)


class Cameras:
    """gym-hil's two cameras, drawn simply enough to keep up without a GPU.

    The images have no shadows or reflections, and show the arm's collision shapes in place of its meshes.
    """

    def __init__(self, env, size=64):
        self.env = env
        env.model.vis.quality.offsamples = 0
        env.model.vis.quality.shadowsize = 0
        self.renderer = mujoco.Renderer(env.model, size, size)
        atexit.register(self.renderer.close)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self.renderer.scene.flags[flag] = False
        self.options = mujoco.MjvOption()
        self.options.geomgroup[2] = 0  # the meshes
        self.options.geomgroup[3] = 1  # the collision shapes

    def frames(self):
        front, wrist = self.env.camera_id
        return {"front": self.frame(front), "wrist": self.frame(wrist)}

    def frame(self, camera):
        self.renderer.update_scene(self.env.data, camera, self.options)
        return self.renderer.render()
