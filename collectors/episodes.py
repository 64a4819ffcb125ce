"""Scoring: the one evaluation loop, for live runs and for checkpoints."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from collectors.worker import Pulse, fault_of
from mtsac.core.scores import Outcome, Plan
from mtsac.core.settings import Config
from mtsac.policy.policy import Policy
from mtsac.suites.env import Env, Unstable
from mtsac.suites.pool import Suite
from mtsac.wire.messages import Evaluate, Failed, Score


class Actor(Protocol):
    def episode(self, task: str) -> Callable[[Any], Any]: ...


def play(env: Env, act: Callable[[Any], Any], plan: Plan, task: int, goal: int, after_step: Pulse) -> Outcome:
    """One episode, with every real step taken."""
    observation = env.reset(plan.seed, goal)
    steps, total, success = 0, 0.0, None
    try:
        while steps < plan.max_steps:
            if not np.isfinite(observation).all() or not np.isfinite(action := act(observation)).all():
                raise Unstable
            step = env.step(action)
            if not math.fabs(step.reward) < 1e100:
                raise Unstable
            observation, steps, total = step.observation, steps + 1, total + step.reward
            success = success or (success if step.success is None else step.success)
            after_step()
            if step.terminated or step.truncated or (success and plan.stop_at_success):
                break
    except Unstable:
        return Outcome(task, steps, total, False if success is not None or env.reports_success else None, void=True)
    return Outcome(task, steps, total, success)


def play_all(
    suite: Suite, actor: Actor, plan: Plan, task: int, episodes: Iterable[int], pulse: Pulse
) -> tuple[Outcome, ...]:
    entry = suite.tasks[task]
    fixed = plan.fixed_goal and entry.gym is None
    with suite.borrow(task) as env:
        return tuple(
            play(env, actor.episode(entry.name), plan, task, 0 if fixed else episode, pulse) for episode in episodes
        )


class Evaluator:
    def __init__(self, config: Config, suite: Suite, pulse: Pulse) -> None:
        self._suite, self._pulse = suite, pulse

    def __call__(self, work: Evaluate, policy: Policy) -> Score | Failed:
        episodes = range(work.first, work.first + work.count)
        try:
            outcomes = play_all(self._suite, policy, work.plan, work.task, episodes, self._pulse)
        except Exception:
            return Failed(job=work.job, fault=fault_of(work.task))
        # Hashed now, from the network that acted. An echo of the trainer's digest would prove nothing.
        return Score(job=work.job, version=policy.version, digest=policy.digest, outcomes=outcomes)
