"""Train RLtools' default SAC on Pendulum. `small_task` times this as a command, so it imports nothing of mtsac's.

With no arguments, it takes its default 10,000 steps. With a return and some seeds, it scores its policy from those
seeds' start states after every 1,000 steps, which is its own default interval, and stops once it has that return.
"""

import itertools
import sys
from typing import Any

import gymnasium
import numpy as np
import rltools

_STEPS_BETWEEN_SCORES = 1000


def make_task() -> Any:
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))


def mean_return(learner: Any, seeds: list[int]) -> float:
    task, total = make_task(), 0.0
    for seed in seeds:
        observation, _ = task.reset(seed=seed)
        for _ in range(task.spec.max_episode_steps):
            observation, reward, *_ = task.step(learner.action(observation))
            total += reward
    return total / len(seeds)


def main(seed: int, goal: float | None = None, *start_seeds: int) -> None:
    def make_seeded_task() -> Any:
        task = make_task()
        task.reset(seed=seed)
        return task

    learner = rltools.SAC(make_seeded_task, enable_evaluation=False).State(seed)
    for step in itertools.count(1):
        is_over = learner.step()
        if goal is not None and step % _STEPS_BETWEEN_SCORES == 0 and mean_return(learner, list(start_seeds)) >= goal:
            return
        if is_over:
            sys.exit(None if goal is None else f"RLtools has not reached a return of {goal} in its {step:,} steps")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
