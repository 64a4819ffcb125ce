"""Scoring: the one evaluation loop, for live runs and for checkpoints."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from msgspec.structs import replace

from collectors.members import play_members
from collectors.worker import TASK_ERRORS, Heartbeat, fault_of
from mtsac.acting.policy import Policy
from mtsac.envs.env import Env
from mtsac.envs.pool import EnvPool
from mtsac.errors import Unstable
from mtsac.records.experience import Fault
from mtsac.records.scores import Outcome, Plan, Start
from mtsac.settings.schema import Config
from mtsac.wire.messages import Evaluate, Failed, Score


class Actor(Protocol):
    def episode(self, task: str) -> Callable[[Any], Any]: ...

    def at_random(self, task: str, seed: int) -> Callable[[Any], Any]: ...


def play(
    env: Env, act: Callable[[Any], Any], plan: Plan, task: int, at: Start, after_step: Heartbeat, looks_every: int = 1
) -> Outcome:
    """One episode, with every real step taken."""
    observation = env.reset(at)
    start, steps, total, success, over = zlib.crc32(observation.tobytes()), 0, 0.0, None, False
    helped = False  # such an episode is played to its end, and is void
    try:
        while steps < plan.max_steps and not over:
            if not np.isfinite(observation).all() or not np.isfinite(action := act(observation)).all():
                raise Unstable
            step = env.step(action, look=(steps + 1) % looks_every == 0)
            if not math.fabs(step.reward) < 1e100:
                raise Unstable
            observation, steps, total = step.observation, steps + 1, total + step.reward
            success = success or (success if step.success is None else step.success)
            after_step()
            helped = helped or step.executed is not None
            over = step.terminated or step.truncated or bool(success and plan.stop_at_success)
    except Unstable:
        return Outcome(task, steps, total, False if success is not None or env.reports_success else None, void=True)
    return Outcome(task, steps, total, success and not helped, helped, cut=not over, start=start)


def play_all(
    pool: EnvPool,
    actor: Actor,
    plan: Plan,
    task: int,
    episodes: Sequence[int],
    heartbeat: Heartbeat,
    acted_as: str | None = None,
) -> tuple[tuple[Outcome, ...], tuple[Fault, ...]]:
    """An episode that raises gets a second try in a new environment, and is void if that raises too.

    A batched simulator plays them in rounds, one for each member, so that short ones are not favoured.
    """
    entry = pool.config.tasks[task]
    name, outcomes, faults = acted_as or entry.name, list[Outcome](), list[Fault]()

    def alone(start: Start, at_random: bool) -> tuple[list[Outcome], Fault | None]:
        act = actor.at_random(name, seed=start.goal) if at_random else actor.episode(name)
        env = pool.take(task, new=bool(entry.keeps_state))
        try:
            outcome = play(env, act, plan, task, start, heartbeat, pool.config.policy.action_repeat)
        except TASK_ERRORS:
            pool.discard(env)
            return [Outcome(task, 0, 0.0, False if env.reports_success else None, void=True)], fault_of(task)
        pool.discard(env) if entry.keeps_state else pool.give_back(task, env)
        return [outcome], None

    def together(start: Start, at_random: bool) -> tuple[list[Outcome], Fault | None]:
        assert isinstance(actor, Policy)
        simulator, head = pool.simulator(task), actor.task_index(name)
        count = min(simulator.members, len(episodes) - len(outcomes))
        try:
            return play_members(simulator, actor, head, plan, task, start, count, heartbeat, at_random), None
        except TASK_ERRORS:
            pool.discard(simulator)
            return [Outcome(task, 0, 0.0, None, void=True)] * count, fault_of(task)

    attempt = together if entry.vector else alone
    while len(outcomes) < len(episodes):
        start = plan.start(episodes[len(outcomes)], pool.suite_of[task].fixed_goal)
        played, fault = attempt(start, False)
        if fault:
            played, again = attempt(start, False)
            faults.append(again or fault)
        # Where rewards are costs, ending early would pay.
        if any(one.void for one in played) and not entry.return_range:
            played = [
                replace(one, total_reward=min(one.total_reward, chance.total_reward)) if one.void else one
                for one, chance in zip(played, attempt(start, True)[0], strict=True)
            ]
        outcomes += played
    return tuple(outcomes), tuple(faults)


class Evaluator:
    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None:
        self._pool, self._heartbeat = pool, heartbeat

    def __call__(self, work: Evaluate, policy: Policy) -> Score | Failed:
        episodes = range(work.first, work.first + work.count)
        try:
            outcomes, faults = play_all(self._pool, policy, work.plan, work.task, episodes, self._heartbeat)
        except TASK_ERRORS:
            return Failed(job=work.job, fault=fault_of(work.task))
        # Hashed now, from the network that acted. An echo of the trainer's digest would prove nothing.
        return Score(work.job, policy.version, policy.digest, outcomes, faults)
