"""Plays the episodes of an evaluation plan, for a live run and for a checkpoint alike."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from collectors.worker import TASK_ERRORS, Heartbeat, fault_of
from mtsac.acting.actor import Actor, PolicyActor, ScriptedActor
from mtsac.acting.policy import Policy
from mtsac.acting.rollout import Rollout, play
from mtsac.envs.env import heartbeats_to
from mtsac.envs.pool import EnvPool
from mtsac.envs.vector.envs import VectorEnvs
from mtsac.records.experience import Fault
from mtsac.records.scores import Outcome, Plan, Start
from mtsac.settings.schema import Config
from mtsac.spaces import trees
from mtsac.wire.messages import Evaluate, Failed, Score

MakeActor = Callable[[int], Actor]  # from a number of slots


class Evaluator:
    """An evaluator's job: score some episodes of one task."""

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


def play_all(
    pool: EnvPool,
    policy: Policy,
    plan: Plan,
    task: int,
    episodes: Sequence[int],
    heartbeat: Heartbeat,
    acted_as: str | None = None,
) -> tuple[tuple[Outcome, ...], tuple[Fault, ...]]:
    """Play these episodes of the plan. One that raises gets a second try in a new environment, and then is void.

    A batched simulator plays them in rounds, one in each sub-environment, so that short episodes are not favoured.
    """
    entry = pool.config.tasks[task]
    head = policy.task_index(acted_as or entry.name)
    play_round = _play_batch if entry.vector else _play_single
    outcomes, faults = list[Outcome](), list[Fault]()
    with heartbeats_to(heartbeat):
        while len(outcomes) < len(episodes):
            start = plan.start(episodes[len(outcomes)], pool.suite_of[task].fixed_goal)
            attempt = functools.partial(play_round, pool, plan, task, start, len(episodes) - len(outcomes))
            played, fault = attempt(lambda slots: PolicyActor(policy, [head] * slots))
            if fault:
                played, second_fault = attempt(lambda slots: PolicyActor(policy, [head] * slots))
                faults.append(second_fault or fault)
            # Where rewards are costs, ending early would pay. So a void episode earns no more than random actions do.
            if any(outcome.void for outcome in played) and not entry.return_range:
                by_chance, _ = attempt(functools.partial(_random_actor, policy, head, start.goal))
                played = list(map(_at_most_by_chance, played, by_chance))
            outcomes += played
    return tuple(outcomes), tuple(faults)


def _play_single(
    pool: EnvPool, plan: Plan, task: int, start: Start, wanted: int, make_actor: MakeActor
) -> tuple[list[Outcome], Fault | None]:
    """Play one episode in a single environment."""
    keeps_state = bool(pool.config.tasks[task].keeps_state)
    env, checksums = pool.take(task, new=keeps_state), list[int]()

    def note_start(rollout: Rollout) -> None:
        if not checksums:
            checksums.append(_checksum(rollout.envs.observations[0]))

    try:
        rollout = play(env, make_actor(1), start, plan.max_steps, plan.stop_at_success, note_start)
    except TASK_ERRORS:
        pool.discard(env)
        return [Outcome(task, 0, 0.0, False if env.reports_success else None, void=True)], fault_of(task)
    if keeps_state:
        pool.discard(env)
    else:
        pool.give_back(task, env)
    return _scored_outcomes(rollout, task, checksums), None


def _play_batch(
    pool: EnvPool, plan: Plan, task: int, start: Start, wanted: int, make_actor: MakeActor
) -> tuple[list[Outcome], Fault | None]:
    """Play the first episode of up to `wanted` sub-environments, however long the slowest takes."""
    simulator = pool.simulator(task)
    envs, count = VectorEnvs(simulator), min(simulator.num_envs, wanted)
    rollout = Rollout(envs, make_actor(simulator.num_envs), plan.max_steps, plan.stop_at_success)
    try:
        envs.reset(start.reset_seed)
        checksums = [_checksum(trees.take_rows(envs.observations, slot)) for slot in range(count)]
        rollout.begin(np.arange(simulator.num_envs) < count)
        while rollout.running.any():
            rollout.step(rollout.running)
    except TASK_ERRORS:
        pool.discard(simulator)
        return [Outcome(task, 0, 0.0, None, void=True)] * count, fault_of(task)
    return _scored_outcomes(rollout, task, checksums), None


def _scored_outcomes(rollout: Rollout, task: int, checksums: list[int]) -> list[Outcome]:
    """Return the outcomes of the first slots. In a score, an episode in which somebody helped is void."""
    slots = slice(len(checksums))
    return [
        replace(outcome, void=True) if outcome.void or helped else replace(outcome, start=checksum)
        for outcome, helped, checksum in zip(
            rollout.outcomes(task, slots), rollout.helped[slots], checksums, strict=True
        )
    ]


def _random_actor(policy: Policy, head: int, seed: int, slots: int) -> Actor:
    """Make an actor whose actions are uniform, and drawn anew at every step."""
    rng, action_format = np.random.default_rng(seed), policy.spec.action_format(head)
    return ScriptedActor(slots, lambda _: action_format.to_actions(rng.uniform(-1, 1, (slots, policy.head.size))))


def _at_most_by_chance(outcome: Outcome, by_chance: Outcome) -> Outcome:
    if not outcome.void:
        return outcome
    return replace(outcome, total_reward=min(outcome.total_reward, by_chance.total_reward))


def _checksum(observation: Any) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in trees.list_arrays(observation)))
