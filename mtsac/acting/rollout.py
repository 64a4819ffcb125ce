"""The one episode loop. Training, scoring, recording, videos and scripted experts all use it.

envs.reset(...)
rollout = Rollout(envs, actor, max_steps)
rollout.begin(every_slot)
while rollout.running.any():
    rollout.step(rollout.running)
outcomes = rollout.outcomes(task, every_slot)
"""

import secrets
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtsac.acting.actor import Actor, Mask, PolicyActor, ScriptedActor
from mtsac.envs.env import Env
from mtsac.envs.info_keys import NO_FLAG
from mtsac.envs.interface import EnvList, Envs, FullSteps, Transition
from mtsac.records.episode import Episode
from mtsac.records.experience import StepCount, Steps
from mtsac.records.scores import Outcome, Start

LARGEST_REWARD = 1e30  # so that sums of rewards stay finite in float32


class Rollout:
    """Steps one episode in each slot, and keeps what each has come to.

    An episode that meets a number that is not finite, or whose environment raises, is *void* and stops there.
    """

    def __init__(self, envs: Envs, actor: Actor, max_steps: int, stop_at_success: bool = False) -> None:
        self.envs, self.actor, self._stop_at_success = envs, actor, stop_at_success
        slots = len(actor.steps)
        self.max_steps = np.full(slots, max_steps)
        self.running = np.zeros(slots, bool)
        self.cut = np.zeros(slots, bool)  # stopped by `max_steps`, before the task ended the episode
        self.void = np.zeros(slots, bool)
        self.helped = np.zeros(slots, bool)  # somebody has corrected an action
        self.latest: Transition | None = None
        self._returns = np.zeros(slots)
        self.success = np.full(slots, NO_FLAG, np.int8)

    def begin(self, which: Mask) -> None:
        """Begin episodes in these slots, whose environments have just been reset."""
        self.running = self.running | which
        self.cut[which] = self.void[which] = self.helped[which] = False
        self._returns[which], self.success[which] = 0, NO_FLAG
        self._observe_starts(which)

    def step(self, which: Mask, most_steps: int = sys.maxsize) -> int:
        """Make a decision where one is due, and step these running slots. Return how many simulator steps count."""
        actor = self.actor
        with np.errstate(all="ignore"):  # numbers that are not finite are found just below
            actor.decide(which)
        which = self._void_where(which, actor.find_broken())
        repeats = (np.minimum(actor.decides_at, self.max_steps) - actor.steps) * which
        transition = self.latest = self.envs.step(actor.actions, repeats, most_steps)

        which = self._void_where(which, transition.failed)
        rewards = transition.rewards[0] if len(transition.rewards) == 1 else sum(transition.rewards)
        is_sound = np.abs(rewards) < LARGEST_REWARD
        if np.count_nonzero(is_sound) < len(is_sound):
            which = self._void_where(which, ~is_sound)
        stepped = which & (transition.counts > 0)
        np.maximum(self.success, transition.success, out=self.success, where=stepped)
        steps = actor.steps + transition.counts
        ended = transition.ended | (self.success > 0) if self._stop_at_success else transition.ended
        stops = stepped & (ended | (steps >= self.max_steps))

        for slot, executed in transition.corrections.items():
            actor.correct(slot, executed)
        stepped, taken = self._follow_up(transition, stepped, steps >= actor.decides_at, stops, most_steps)
        np.copyto(actor.steps, steps, where=stepped)
        for paid in transition.rewards:  # one by one, so that a score equals that of a user's own loop to the bit
            np.add(self._returns, paid, out=self._returns, where=stepped)
        for slot in transition.corrections:
            self.helped[slot] |= stepped[slot]
        if np.count_nonzero(stops):
            self.cut |= stops & stepped & ~ended
            self.running = self.running & ~stops
        if transition.only_reset is not None:
            self._observe_starts(which & transition.only_reset)
        return taken

    def outcomes(self, task: int, which: Any) -> list[Outcome]:
        """Describe these slots' episodes. One that was helped is no success of the policy's."""
        columns = self.actor.steps, self._returns, self.success, self.void, self.helped, self.cut
        return [
            Outcome(task, steps, total, None if flag == NO_FLAG else bool(flag) and not (void or helped), void, cut)
            for steps, total, flag, void, helped, cut in zip(*(array[which].tolist() for array in columns), strict=True)
        ]

    def _follow_up(
        self, transition: Transition, stepped: Mask, is_due: Mask, stops: Mask, most_steps: int
    ) -> tuple[Mask, int]:
        """Show the actor what the step has led to. Return the slots whose step counts, and their simulator steps."""
        self.actor.observe(self.envs.observations, stepped & is_due & ~stops)
        return stepped, int(transition.counts @ stepped)

    def _observe_starts(self, which: Mask) -> None:
        self.actor.restart(which)
        self.actor.observe(self.envs.observations, which)

    def _void_where(self, which: Mask, broken: Mask | None) -> Mask:
        """Stop the episodes that are `broken`, among `which`. Return the other slots of `which`."""
        if broken is None:
            return which
        self.void |= which & broken
        self.running = self.running & ~self.void
        return which & ~broken


class TrainingRollout(Rollout):
    """A rollout that also hands its steps to `record`, for replay."""

    actor: PolicyActor

    def __init__(
        self, envs: Envs, actor: PolicyActor, max_steps: int, record: Callable[[Steps], None], stop_at_success: bool
    ) -> None:
        super().__init__(envs, actor, max_steps, stop_at_success)
        slots = len(actor.steps)
        self._record, self._slots, self._nobody = record, np.arange(slots), np.zeros(slots, bool)
        self.episode_keys = np.zeros(slots, int)  # by which replay tells that two trajectories are of one episode
        self._next_key = 1 + secrets.randbelow(10**15)
        self.unreported_steps = np.zeros(slots, int)
        self._info: dict[str, np.ndarray] = {}  # by key: each slot's sum of values, and their count

    def begin(self, which: Mask) -> None:
        count = int(np.count_nonzero(which))
        self.episode_keys = self.episode_keys.copy()  # recorded steps hold the old array
        self.episode_keys[which] = self._next_key + np.arange(count)
        self._next_key += count
        super().begin(which)

    def take_step_count(self, task: int, which: Any) -> StepCount:
        """Report the steps that these slots have taken since their last report."""
        totals = {key: sums[:, which].reshape(2, -1).sum(1) for key, sums in self._info.items()}
        means = {key: float(total / count) for key, (total, count) in totals.items() if count}
        report = StepCount(task, int(self.unreported_steps[which].sum()), means)
        self.unreported_steps[which] = 0
        for sums in self._info.values():
            sums[:, which] = 0
        return report

    def _follow_up(
        self, transition: Transition, stepped: Mask, is_due: Mask, stops: Mask, most_steps: int
    ) -> tuple[Mask, int]:
        """Also read last observations, which replay needs. A step that leads to no finite one does not count."""
        actor, features = self.actor, self.actor.features
        is_out_of_budget = transition.counts @ stepped >= most_steps
        ends_decision = stepped if is_out_of_budget else stepped & (is_due | stops)
        blind = transition.blind
        actor.observe(self.envs.observations, ends_decision if blind is None else ends_decision & ~blind, stops)
        stepped = self._void_where(stepped, actor.find_broken())

        decisions, expert = actor.decisions, self._nobody
        if transition.corrections:
            decisions, expert = decisions.copy(), expert.copy()
            for slot, executed in transition.corrections.items():
                decisions[slot], expert[slot] = actor.formats[slot].to_decisions(executed).mean(0), True
            stepped = self._void_where(stepped, np.asarray(~np.isfinite(decisions).all(1)))

        counts, is_stored = transition.counts * stepped, ends_decision & stepped
        if blind is not None:  # a terminal step needs no last observation, since nothing is bootstrapped from it
            is_stored &= transition.terminated | ~blind
        reported = counts
        if is_out_of_budget:
            actor.decides_at[stepped] = (actor.steps + counts)[stepped]
            reported = counts * (np.cumsum(counts) <= most_steps)  # a batched simulator may have gone past the budget
            is_stored &= reported > 0
        self.unreported_steps += reported
        for key, values in transition.info.items():
            is_known = stepped & np.isfinite(values)
            sums = self._info.setdefault(key, np.zeros((2, len(values))))
            sums += np.where(is_known, values, 0), is_known

        stored = slice(None) if np.count_nonzero(is_stored) == len(is_stored) else is_stored
        self._record(
            Steps(
                slots=self._slots,
                episodes=self.episode_keys,
                tasks=actor.tasks,
                counts=counts,
                decisions=decisions,
                rewards=transition.rewards[0],
                expert=expert,
                terminated=transition.terminated,
                solved=stops & (self.success > 0),
                ends_decision=ends_decision,
                is_stored=is_stored,
                features=features[stored],
                next_features=actor.features[stored],
            )
        )
        return stepped, int(reported.sum())


def play(
    env: Env,
    actor: Actor,
    start: Start,
    max_steps: int,
    stop_at_success: bool = False,
    watch: Callable[[Rollout], None] = lambda rollout: None,
) -> Rollout:
    """Play one episode in which every step is taken in full. Call `watch` after the reset, and after each decision."""
    envs = EnvList(1, in_full=FullSteps(actor.repeat, stop_at_success))
    rollout = Rollout(envs, actor, max_steps, stop_at_success)
    envs.reset(0, env, start)
    rollout.begin(np.ones(1, bool))
    if env.reports_success:  # so that an episode that is void from the start counts as a failure
        rollout.success[0] = 0
    watch(rollout)
    while rollout.running[0]:
        rollout.step(rollout.running)
        envs.raise_error(0)
        if not rollout.void[0]:
            watch(rollout)
    return rollout


class RecordedEpisode(NamedTuple):
    episode: Episode  # its observations are flat, where the task's are no Box
    success_flags: list[bool | None]  # of each step


def record_episode(
    env: Env,
    act: Callable[[Any], Any],
    task: str,
    start: Start,
    max_steps: int,
    watch: Callable[[Rollout], None] = lambda rollout: None,
) -> RecordedEpisode | None:
    """Play one episode on a function of the observation, and keep every step. Return None if the episode is void.

    No step counts as an expert's but one that somebody corrected.
    """
    observations, actions, steps = list[Any](), list[Any](), list[Transition]()

    def keep_step(rollout: Rollout) -> None:
        step = rollout.latest
        if step and step.blind is not None and not step.terminated[0] and steps:
            return  # a time-out whose observation is not known
        observations.append(np.array(rollout.envs.observations[0]))
        if step:
            steps.append(step)
            actions.append(step.corrections[0][0] if step.corrections else rollout.actor.actions[0])
        watch(rollout)

    # The function gets a copy, since some write into what they are given.
    actor = ScriptedActor.of_one(lambda observation: act(observation.copy()))
    if play(env, actor, start, max_steps, watch=keep_step).void[0]:
        return None
    flags = [None if step.success[0] == NO_FLAG else bool(step.success[0]) for step in steps]
    episode = Episode(
        task=task,
        observations=np.array(observations),
        actions=np.array(actions),
        rewards=np.array([step.rewards[0][0] for step in steps]),
        terminated=bool(steps[-1].terminated[0]),
        success=None if set(flags) == {None} else any(flags),
        expert=np.array([bool(step.corrections) for step in steps]),
    )
    return RecordedEpisode(episode, flags)
