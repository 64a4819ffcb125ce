"""A collector's job: act on one version of the policy, and return a chunk of experience."""

import numpy as np
from msgspec.structs import replace

from collectors.batch_episodes import BatchEpisodes
from collectors.single_episodes import SingleEpisodes
from collectors.worker import TASK_ERRORS, Heartbeat, fault_of
from mtsac.acting.policy import Policy
from mtsac.envs.env import heartbeats_to
from mtsac.envs.pool import EnvPool
from mtsac.records.experience import Trajectories, Transitions
from mtsac.settings.schema import Config
from mtsac.wire.messages import Act


class Collector:
    """Plays a slice of an episode for each task that the trainer names. A task that raises loses only its own slice."""

    def __init__(self, config: Config, pool: EnvPool, heartbeat: Heartbeat) -> None:
        self._config, self._pool, self._heartbeat = config, pool, heartbeat
        self._slice_steps = config.slice_steps
        self._singles: SingleEpisodes | None = None
        self._batches: dict[int, BatchEpisodes] = {}

    def __call__(self, work: Act, policy: Policy) -> Transitions:
        rng = np.random.default_rng(work.seed)
        batched = [task for task in dict.fromkeys(work.tasks) if self._config.tasks[task].vector]
        chunk = Transitions(version=policy.version, ticket=work.ticket, step_counts=(), trajectories=None)
        with heartbeats_to(self._heartbeat):
            if single := tuple(task for task in work.tasks if task not in batched):
                chunk = self._collect_singles(replace(work, tasks=single), policy, rng)
            for task in batched:
                steps_left = work.most_steps - chunk.steps
                chunk = self._add_batch(chunk, task, replace(work, most_steps=steps_left), policy, rng)
        return chunk

    def _collect_singles(self, work: Act, policy: Policy, rng: np.random.Generator) -> Transitions:
        if policy.controllers.keep_one_state:
            return self._collect_one_by_one(work, policy, rng)
        if self._singles is None:
            # Each task may have a whole chunk's episodes paused at once.
            pausing_tasks = sum(not task.vector for task in self._config.tasks) if self._slice_steps else 1
            slots = pausing_tasks * max(self._config.workers.chunk_episodes, len(work.tasks))
            self._singles = SingleEpisodes(self._pool, policy, slots)
        return self._singles.collect(work, policy, rng, self._slice_steps)

    def _collect_one_by_one(self, work: Act, policy: Policy, rng: np.random.Generator) -> Transitions:
        """Play only the work's first episode, and play it whole, because a controller can follow only one at a time."""
        self._singles = self._singles or SingleEpisodes(self._pool, policy, slots=1)
        return self._singles.collect(replace(work, tasks=work.tasks[:1]), policy, rng, slice_steps=None)

    def _add_batch(
        self, chunk: Transitions, task: int, work: Act, policy: Policy, rng: np.random.Generator
    ) -> Transitions:
        """Return the chunk with the steps of one batched task added."""
        try:
            if task not in self._batches:
                self._batches[task] = BatchEpisodes(task, self._pool, policy, self._slice_steps)
            more = self._batches[task].collect(work, policy, rng)
        except TASK_ERRORS:
            fault = fault_of(task)
            if broken := self._batches.pop(task, None):
                self._pool.discard(broken.simulator)
            return replace(chunk, faults=(*chunk.faults, fault))
        return replace(
            chunk,
            step_counts=chunk.step_counts + more.step_counts,
            outcomes=chunk.outcomes + more.outcomes,
            trajectories=Trajectories.chain(list(filter(None, (chunk.trajectories, more.trajectories)))),
        )
