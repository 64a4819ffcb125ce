"""The stand-in for hardware in robot.py: gym-hil's simulated Panda arm at 10 Hz, and a script in place of a person."""

import atexit
import os
import time

import numpy as np

os.environ.setdefault("MUJOCO_GL", "egl")  # gym-hil opens a renderer even where it draws nothing
os.environ.setdefault("PYNPUT_BACKEND", "dummy")  # gym-hil imports a keyboard library, which would need a display
import mujoco
from gym_hil.envs import PandaPickCubeGymEnv
from scripts import METRES_A_STEP, joystick

POSITION_NOISE = 0.002  # metres, on the cheap arm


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
        """Return the joystick's action, with the noise of an unsteady hand."""
        return np.clip(joystick(self.to_cube, self.gripper) + noise * np.random.normal(size=4), -1, 1)


class CheapArm(Arm):
    """The same arm with the faults of a cheap real one, and a demonstrator who is less steady.

    In each episode, actions are 1 to 3 periods late. Positions have 2 mm of noise. The gripper is only open or closed,
    so an action looks like {"move": [x, y, z], "grip": 0 or 1}.
    """

    def reset(self):
        self.on_the_way = [np.array([0, 0, 0, -1.0])] * np.random.randint(1, 4)  # sent, and not yet executed
        self.speed = np.random.uniform(0.5, 1)  # of the demonstrator
        self.pause_steps = 0
        return super().reset()

    def step(self, action):
        self.on_the_way.append(np.append(action["move"], 1 if action["grip"] else -1))
        return super().step(self.on_the_way.pop(0))

    def observe(self, state):
        observation = super().observe(state)
        for key in observation.keys() & {"hand", "to_cube"}:
            observation[key] = observation[key] + np.random.normal(0, POSITION_NOISE, 3)
        return observation

    def scripted_action(self, noise=0.1):
        """Return what a person would do who has got used to the delay, and who sometimes stops to look."""
        still_to_move = METRES_A_STEP * sum(action[:3] for action in self.on_the_way)
        action = joystick(self.to_cube, self.gripper, still_to_move)
        self.pause_steps = np.random.randint(2, 7) if np.random.random() < 0.03 else max(self.pause_steps - 1, 0)
        move = np.zeros(3) if self.pause_steps else self.speed * action[:3] + noise * np.random.normal(size=3)
        return {"move": move.clip(-1, 1), "grip": int(action[3] > 0)}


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
