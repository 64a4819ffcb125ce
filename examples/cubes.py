"""Demonstrate OGBench's cube tasks with a script, and save the successful episodes as .npz files.

    python examples/cubes.py double --episodes 100

The script reads only the task's observation and the goal that `reset` gives. It moves one cube after another.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# Where the observation has each part. Positions there are in decimetres.
HAND, HAND_YAW, CONTACT, FIRST_CUBE, NUMBERS_PER_CUBE = slice(12, 15), slice(15, 17), 18, 19, 9
CUBE_SIZE = 0.04  # metres, like all lengths below
METRES_A_STEP, RADIANS_A_STEP = 0.05, 0.3  # how far an action of 1 moves and turns the hand
TRAVEL_HEIGHT = 0.1  # above the hand's destination
PARKING = np.array([0.1, 0, 0])  # while a cube's goal is taken, the cube waits this far from it
OPEN, CLOSE = -1.0, 1.0
NOISE = 0.1  # the standard deviation of what is added to each action
FIRST_SEED = 1_000_000


def cubes_in(observation: Vector) -> tuple[Vector, Vector]:
    """Return the position and the yaw of each cube."""
    cubes = observation[FIRST_CUBE:].reshape(-1, NUMBERS_PER_CUBE)
    return cubes[:, :3] / 10, np.arctan2(cubes[:, 8], cubes[:, 7])


def is_taken(place: Vector, others: Vector) -> bool:
    """Return whether one of the other cubes lies at this place."""
    return bool((np.abs(others - place) < [CUBE_SIZE, CUBE_SIZE, CUBE_SIZE / 2]).all(axis=1).any())


def destination_of(cube: int, cubes: Vector, goals: Vector) -> Vector:
    """Return the cube's goal, or a place beside it while another cube lies there."""
    is_blocked = is_taken(goals[cube], np.delete(cubes, cube, axis=0))
    return goals[cube] + PARKING * is_blocked


def next_cube(cubes: Vector, goals: Vector) -> int:
    """Choose a cube that is not at its goal. Prefer one that is uncovered, has a free goal, and belongs low down."""

    def urgency(cube: int) -> tuple[bool, bool, bool, float]:
        others = np.delete(cubes, cube, axis=0)
        is_placed = bool(np.linalg.norm(cubes[cube] - goals[cube]) < 0.035)
        is_covered = is_taken(cubes[cube] + [0, 0, CUBE_SIZE], others)
        return is_placed, is_covered, is_taken(goals[cube], others), round(goals[cube, 2], 2)

    return min(range(len(cubes)), key=urgency)


def move(start: Vector, destination: Vector) -> Vector:
    """Return the action's first three numbers for a move along an arch: up, across, and down."""
    across = destination[:2] - start[:2]
    height = destination[2] + np.clip(3 * (np.linalg.norm(across) - 0.01), 0, TRAVEL_HEIGHT)
    rise = height - start[2]
    readiness = np.clip(2 - rise / 0.04, 0, 1)  # a hand that is far too low only rises
    across = across / max(np.linalg.norm(across), METRES_A_STEP)
    return np.append(readiness * across, rise / METRES_A_STEP)


def act(observation: Vector, goals: Vector) -> Vector:
    """Return the script's action: a move, a turn, and a command for the gripper."""
    hand = observation[HAND] / 10
    cubes, yaws = cubes_in(observation)
    distances = np.linalg.norm(cubes - hand, axis=1)
    nearest = int(distances.argmin())
    if distances[nearest] < 0.03 and observation[CONTACT] > 0.5:
        destination = destination_of(nearest, cubes, goals)
        has_arrived = np.linalg.norm(destination - cubes[nearest]) < 0.015
        return np.append(move(cubes[nearest], destination), [0, OPEN if has_arrived else CLOSE])
    cube = next_cube(cubes, goals)
    cosine, sine = observation[HAND_YAW]
    turn = (yaws[cube] - np.arctan2(sine, cosine) + np.pi / 4) % (np.pi / 2) - np.pi / 4  # any face of a cube will do
    return np.append(move(hand, cubes[cube]), [turn / RADIANS_A_STEP, CLOSE if distances[cube] < 0.02 else OPEN])


def demonstrate(size: str, episodes: int, out: Path, task: int) -> None:
    """Play one task until so many episodes have succeeded."""
    env = gymnasium.make(f"ogbench:cube-{size}-singletask-task{task}-v0")
    rng = np.random.default_rng(task)
    folder = out / size / f"{size}-{task}"  # a folder of datasets is matched to the tasks by their names
    folder.mkdir(parents=True)
    saved = played = 0
    while saved < episodes:
        observation, info = env.reset(seed=FIRST_SEED + 10_000 * task + played)
        goals, _ = cubes_in(info["goal"])
        observations, actions, rewards = [observation], [], []
        terminated = truncated = False
        while not (terminated or truncated):
            action = (act(observation, goals).clip(-1, 1) + rng.normal(0, NOISE, 5)).clip(-1, 1)
            observation, reward, terminated, truncated, info = env.step(action)
            observations.append(observation)
            actions.append(action)
            rewards.append(reward)
        played += 1
        if info["success"]:
            np.savez(folder / f"{saved}.npz", observations=observations, actions=actions, rewards=rewards)
            saved += 1
    print(f"{folder}: {saved} of {played} episodes succeeded")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=["single", "double", "triple"], help="how many cubes")
    parser.add_argument("--episodes", type=int, default=20, help="for each of the five tasks (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("demos"), metavar="DIR", help="default: %(default)s")
    arguments = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(demonstrate, arguments.size, arguments.episodes, arguments.out), range(1, 6)))
