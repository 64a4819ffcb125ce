"""Collects a chunk: episodes side by side, on one version, with one forward pass for all."""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from collectors.batch_rollout import BatchRollout
from collectors.exploration import Explorer
from collectors.rollout import Rollout
from collectors.worker import TASK_ERRORS, Heartbeat, fault_of
from mtsac.acting.policy import Policy
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import Fault, Trajectories, Transitions
from mtsac.settings.schema import Config
from mtsac.wire.messages import Act


class Episode(NamedTuple):
    rollout: Rollout
    explorer: Explorer


class Collector:
    """An episode that outlasts its turn goes on at its task's next one, unless the run has to repeat."""

    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None:
        self._config, self._pool, self._heartbeat = config, pool, heartbeat
        self._turn_steps = None if config.train.deterministic else config.workers.turn_steps
        self._paused: dict[int, list[Episode]] = defaultdict(list)
        self._batches: dict[int, BatchRollout] = {}

    def __call__(self, work: Act, policy: Policy) -> Transitions:
        """A task that raises loses only its own turn."""
        rng, turns = np.random.default_rng(work.seed), Counter(work.tasks)
        batched = [task for task in turns if self._config.tasks[task].vector]
        chunk = self._singles(replace(work, tasks=tuple(t for t in work.tasks if t not in batched)), policy, rng)
        for task in batched:
            try:
                chunk = self._with_batch(chunk, task, turns[task], work, policy, rng)
            except TASK_ERRORS:
                chunk = replace(chunk, faults=(*chunk.faults, fault_of(task)))
                if broken := self._batches.pop(task, None):
                    self._pool.discard(broken.simulator)
        return chunk

    def _with_batch(
        self, chunk: Transitions, task: int, turns: int, work: Act, policy: Policy, rng: np.random.Generator
    ) -> Transitions:
        if task not in self._batches:
            self._batches[task] = BatchRollout(task, self._pool, policy, self._turn_steps, self._heartbeat)
        for _ in range(turns):
            if allowed := work.most_steps - chunk.steps:
                span, outcomes = self._batches[task].take_turn(work, rng, allowed)
                chunk = replace(chunk, step_counts=(*chunk.step_counts, span), outcomes=(*chunk.outcomes, *outcomes))
        parts = filter(None, (chunk.trajectories, self._batches[task].take_trajectories()))
        return replace(chunk, trajectories=Trajectories.chain(list(parts)))

    def _singles(self, work: Act, policy: Policy, rng: np.random.Generator) -> Transitions:
        episodes: list[Episode] = []
        faults: list[Fault] = []
        for task in work.tasks:
            try:
                paused = self._paused[task]
                episodes.append(paused.pop(0) if paused else self._begin(task, work, policy, rng))
            except TASK_ERRORS:
                faults.append(fault_of(task))
            self._heartbeat()

        allowed = work.most_steps
        while allowed and (running := [episode for episode in episodes if self._goes_on(episode.rollout)]):
            for episode, decision in zip(running, _decide(running, policy, work.random), strict=True):
                try:
                    allowed -= episode.rollout.step(decision, allowed) if allowed else 0
                except TASK_ERRORS:
                    faults.append(fault_of(episode.rollout.task))
                    episodes.remove(episode)
                self._heartbeat()

        rollouts = [rollout for rollout, _ in episodes if rollout.done or rollout.unreported_steps]
        real, imagined, rules = [], [], dict(work.goal_rules)
        for rollout in filter(lambda rollout: rollout.unreported_steps, rollouts):
            if rollout.task in rules:
                rows, rules[rollout.task] = rollout.in_hindsight(rules[rollout.task], rng)
                imagined += rows
                self._heartbeat()
            real.append(rollout.take_trajectory())
        for episode in episodes:
            if not episode.rollout.done:
                self._pause(episode)
        return Transitions(
            version=policy.version,
            ticket=work.ticket,
            step_counts=tuple(rollout.take_span() for rollout in rollouts),
            outcomes=tuple(rollout.finish() for rollout in rollouts if rollout.done),
            faults=tuple(faults),
            trajectories=Trajectories.join(real, policy.spec.byte_size) if real else None,
            relabelled=Trajectories.join(imagined, policy.spec.byte_size) if imagined else None,
            goal_rules=tuple(pair for pair in rules.items() if pair not in work.goal_rules),
        )

    def _begin(self, task: int, work: Act, policy: Policy, rng: np.random.Generator) -> Episode:
        explorer = Explorer(task, work.progress, self._config.train, policy, int(rng.integers(2**63)))
        return Episode(Rollout(task, self._config, self._pool, policy, rng, task in dict(work.goal_rules)), explorer)

    def _goes_on(self, rollout: Rollout) -> bool:
        return not rollout.done and (self._turn_steps is None or rollout.unreported_steps < self._turn_steps)

    def _pause(self, episode: Episode) -> None:
        if self._turn_steps:
            self._paused[episode.rollout.task].append(episode)
        else:  # the budget has cut it short
            episode.rollout.finish()


def _decide(episodes: list[Episode], policy: Policy, random: bool) -> Any:
    noise = np.array([explorer.noise() for _, explorer in episodes])
    if random:
        return policy.head.at_random(noise)
    asked = [explorer.policy_input(one.recorder.features, one.background, one.steps) for one, explorer in episodes]
    features, tasks = zip(*asked, strict=True)
    outputs = policy.outputs(np.array(features), list(tasks))
    outputs[:, : policy.head.size] += [explorer.push(one.steps) for one, explorer in episodes]
    return policy.head.explore(outputs, noise)
