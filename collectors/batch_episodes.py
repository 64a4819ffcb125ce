"""Collects from a batched simulator, whose sub-environments' episodes go on from one chunk to the next."""

import math

import numpy as np

from mtsac.acting.actor import Mask, PolicyActor
from mtsac.acting.exploration import Explorer
from mtsac.acting.policy import Policy
from mtsac.acting.rollout import TrainingRollout
from mtsac.envs.pool import EnvPool
from mtsac.envs.vector.envs import VectorEnvs
from mtsac.errors import Unstable
from mtsac.records.experience import Transitions
from mtsac.records.scores import Outcome, Start
from mtsac.replay.episodes import TrajectoryBuilder
from mtsac.wire.messages import Act

_USUAL_EPISODE_STEPS = 1000  # over which first episodes are staggered, where a batch states no time limit
_SHORT_SHARE = 1 / 16  # of an episode's length: the longest that a short episode is


class BatchEpisodes:
    """Runs one batched task. Without `slice_steps`, a slice is one whole episode in each sub-environment.

    Otherwise the starts of whole episodes are staggered over the length of one episode. Until its first whole episode
    is due, a sub-environment plays short ones. If all began at once, all bodies would fall over under the untrained
    policy, and lie there for thousands of updates.
    """

    def __init__(self, task: int, pool: EnvPool, policy: Policy, slice_steps: int | None) -> None:
        config = self._config = pool.config
        self._task, self._suite, self.simulator = task, pool.suite_of[task], pool.simulator(task)
        slots = self.simulator.num_envs
        self._envs = VectorEnvs(self.simulator, config.log.info)
        self._explorer = Explorer(slots, policy.head, np.random.default_rng(0), config.train)
        self._actor = PolicyActor(policy, [task] * slots, self._explorer, for_replay=True)
        self._builder = TrajectoryBuilder(policy.spec, config.sac.discount)
        self._rollout = TrainingRollout(self._envs, self._actor, config.train.episode_steps, self._builder.add, False)
        # So that few n-step sums are cut short, and few observations are sent again as a history.
        shortest = max(2 * config.sac.n_step, 4 * (config.policy.history - 1)) * config.policy.action_repeat
        self._steps_each = slice_steps and max(math.ceil(slice_steps / slots), shortest)
        self._has_begun = False
        self._steps_until_whole = np.zeros(slots, int)  # that each slot still has to play in short episodes
        self._short_steps = 0

    def collect(self, work: Act, policy: Policy, rng: np.random.Generator) -> Transitions:
        """Play a slice for each time that the work names this task."""
        self._actor.policy = policy
        self._explorer.rng, self._explorer.progress, self._explorer.is_random = rng, work.progress, work.random
        step_counts, outcomes, steps_left = [], list[Outcome](), work.most_steps
        for _ in range(work.tasks.count(self._task)):
            if steps_left:
                outcomes += self._play_slice(rng, steps_left)
                step_counts.append(self._rollout.take_step_count(self._task, slice(None)))
                steps_left -= step_counts[-1].steps
        return Transitions(
            version=policy.version,
            ticket=work.ticket,
            step_counts=tuple(step_counts),
            outcomes=tuple(outcomes),
            trajectories=self._builder.take(),
        )

    def _play_slice(self, rng: np.random.Generator, steps_left: int) -> list[Outcome]:
        rollout, outcomes, episode_steps = self._rollout, list[Outcome](), self._config.train.episode_steps
        if not (self._has_begun and self._steps_each):
            self._reset(rng)
        for _ in range(self._steps_each or episode_steps):
            were_running = rollout.running
            steps_left -= rollout.step(were_running, steps_left)
            if np.count_nonzero(rollout.running) < len(were_running):
                if rollout.void.all():
                    raise Unstable("every sub-environment has met a number that is not finite")
                is_staggered = rollout.cut & (rollout.max_steps < episode_steps)  # such an episode has no outcome
                outcomes += rollout.outcomes(self._task, were_running & ~rollout.running & ~is_staggered)
                if self._steps_each:
                    self._restart(rng)
                elif not rollout.running.any():
                    break
            if not steps_left:
                break
        return outcomes

    def _reset(self, rng: np.random.Generator) -> None:
        """Begin new episodes in all sub-environments."""
        config, rollout, slots = self._config, self._rollout, self.simulator.num_envs
        start = Start(config.start_seed, self._suite.training_goal(rng))
        self._envs.reset(None if self._has_begun and self._steps_each else start.reset_seed)
        self._has_begun = True
        rollout.begin(np.ones(slots, bool))
        if self._steps_each and self.simulator.can_reset_some:
            length = min(self.simulator.time_limit or _USUAL_EPISODE_STEPS, config.train.episode_steps)
            repeat = config.policy.action_repeat
            self._short_steps = repeat * math.ceil(_SHORT_SHARE * length / repeat)
            self._steps_until_whole[:-1] = repeat * np.ceil(length * np.arange(1, slots) / slots / repeat)
        self._limit_episodes(np.ones(slots, bool))

    def _limit_episodes(self, which: Mask) -> None:
        """Set the lengths of the episodes that begin in these slots."""
        until_whole = self._steps_until_whole[which]
        short = np.minimum(np.minimum(until_whole, self._short_steps), self._config.train.episode_steps)
        self._rollout.max_steps[which] = np.where(until_whole > 0, short, self._config.train.episode_steps)

    def _restart(self, rng: np.random.Generator) -> None:
        """Begin new episodes where the last have ended or been cut. A void episode runs on until its task ends it."""
        rollout = self._rollout
        if rollout.cut.any() and not self.simulator.can_reset_some:
            self._reset(rng)
            return
        which: Mask = rollout.cut | self._envs.have_ended
        if which.any():
            self._envs.restart(rollout.cut)
            # A task that ends its episodes by itself this early needs no more short ones.
            self._steps_until_whole[which] = ((self._steps_until_whole - self._actor.steps) * rollout.cut)[which]
            self._limit_episodes(which)
            rollout.begin(which)
