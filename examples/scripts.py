"""Scripts that pick up the cube: one in place of a person, and a worse one as a base policy."""

import numpy as np

METRES_A_STEP = 0.025  # how far an action of 1 moves the hand
CAMERA_CENTRE = np.array([0.4, 0.0, 0.0])
# A badly calibrated camera sees the cube 25 mm away from its place, and 6% too far from the centre of its image.
CAMERA_SHIFT = np.array([0.018, 0.018, 0])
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
    """Go to where a badly calibrated camera sees the cube, grip at its height, and lift. After a miss, try again.

    This succeeds about half of the time.
    """
    cube = observation["hand"] + observation["to_cube"]
    to_cube = observation["to_cube"] + CAMERA_SHIFT + CAMERA_STRETCH * (cube - CAMERA_CENTRE)
    height = -to_cube[2]  # of the hand above the cube
    if height < 0.025 and observation["gripper"] > 128:
        return np.array([0, 0, 1, 1])
    move = joystick(to_cube, gripper=0)[:3]
    return np.append(move, 1 if height < 0.015 else -1)
