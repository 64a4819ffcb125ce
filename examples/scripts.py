"""Scripts that pick up the cube: one in place of a person, and a worse one as a base policy."""

import numpy as np

METRES_A_STEP = 0.025  # how far an action of 1 moves the hand
CAMERA_CENTRE = np.array([0.4, 0.0, 0.0])
# A badly calibrated camera sees the cube 21 mm to one side, and 6% too far from the centre of its image.
CAMERA_SHIFT = np.array([0, 0.021, 0])
CAMERA_STRETCH = np.array([0.06, 0.06, 0])


def joystick(to_cube, gripper, still_to_move=0):
    """Return what a person with a joystick would do: move above the cube, go down, grip and lift."""
    distance = np.linalg.norm(to_cube)
    if distance < 0.025 and gripper > 128:
        return np.array([0, 0, 1, 1])  # lift, with the gripper closed
    is_beside_cube = np.linalg.norm(to_cube[:2]) > 0.025
    to_target = to_cube - still_to_move + np.array([0, 0, 0.06 if is_beside_cube else 0])
    return np.append(0.6 * to_target / METRES_A_STEP, 1 if distance < 0.015 else -1).clip(-1, 1)


def miscalibrated(observation):
    """Follow the joystick's rule, but misjudge where the cube is. This succeeds about half of the time."""
    cube = observation["hand"] + observation["to_cube"]
    error = CAMERA_SHIFT + CAMERA_STRETCH * (cube - CAMERA_CENTRE)
    return joystick(observation["to_cube"] + error, observation["gripper"])
