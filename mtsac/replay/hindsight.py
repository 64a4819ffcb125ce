"""Hindsight experience replay (Andrychowicz et al., 2017), with the paper's `future` strategy.

Each decision is stored again, with goals that its episode reached later. `Hindsight` does that for every source:
a collector gives it the log of a live episode, and `Recorded` builds the same log from a demonstration.
`mtsac.envs.goals` works out the reward and the ending that the task would have given for the new goal.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np
from gymnasium.spaces import flatten, unflatten

from mtsac.envs.env import Step
from mtsac.envs.goals.episode_log import EpisodeLog, RawStep
from mtsac.envs.goals.relabeler import GoalRelabeler
from mtsac.envs.info_keys import SUCCESS_KEYS
from mtsac.records.episode import Episode
from mtsac.records.experience import LeadIn, Trajectory
from mtsac.records.goal_rule import GoalOutcome, GoalRule
from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats
from mtsac.spaces.structure import describe

log = logging.getLogger(__name__)

# A relabelled step is idle if it both starts and ends at its new goal. This share of idle steps is kept.
# Where an object is rarely moved, nearly all steps are idle, and they would teach the policy to avoid the object.
# A few are needed, to show the critics what being at the goal is worth.
_IDLE_SHARE = 0.1


class Hindsight:
    """Relabels one episode, a slice at a time, while the episode is still being logged.

    `count` goals are drawn for each decision.
    """

    def __init__(self, task: int, episode_log: EpisodeLog, spec: PolicySpec, count: int) -> None:
        self._task = task
        self._log = episode_log
        self._observe = spec.features(task)
        self._reader, self._history = spec.reader(task), spec.acting.history
        self._actions: list[Floats] = []  # one for each decision
        self._goals_per_decision = count
        self._outcomes: list[GoalOutcome] = []  # one for each raw step after the reset
        self._last_decision = 0  # the latest decision that `relabel` has been given

    def relabel(
        self, actions: Floats, relabeler: GoalRelabeler, rule: GoalRule, rng: np.random.Generator
    ) -> tuple[list[Trajectory], GoalRule]:
        """Relabel the decisions since the last call. `actions` has a row for each, as replay stores it.

        Return trajectories of one step each, and the rule with what the real steps have shown.
        """
        first_decision = self._last_decision + 1
        self._last_decision += len(actions)
        self._actions += list(actions)
        raw_steps = self._log.raw_steps
        for index in range(len(self._outcomes), self._log.decisions[self._last_decision].last_raw_step):
            self._outcomes.append(relabeler.outcome(raw_steps[index], raw_steps[index + 1]))
            rule = rule.with_real_step(self._outcomes[-1])

        trajectories: list[Trajectory] = []
        for decision, action in enumerate(actions, first_decision):
            if relabeler.reproduces(self._log, decision, rule.window) is not False:
                trajectories += self._with_later_goals(decision, action, relabeler, rule, rng)
            elif self._last_outcome_of(decision).success:
                rule = rule.refused("its wrappers do something at the goal that cannot be played back")
        return ([] if rule.refusal else trajectories), rule

    def explains_any_decision(self, relabeler: GoalRelabeler, rule: GoalRule) -> bool:
        """Return whether the task's wrappers and the rule account for at least one of the decisions so far."""
        for decision in range(1, self._last_decision + 1):
            outcome = self._last_outcome_of(decision)
            if rule.predict(outcome, outcome.goal_reward) and relabeler.reproduces(self._log, decision, rule.window):
                return True
        return False

    def _last_outcome_of(self, decision: int) -> GoalOutcome:
        return self._outcomes[self._log.decisions[decision].last_raw_step - 1]

    def _with_later_goals(
        self, decision: int, action: Floats, relabeler: GoalRelabeler, rule: GoalRule, rng: np.random.Generator
    ) -> Iterator[Trajectory]:
        """Yield the decision with each drawn goal. A trajectory is `solved` if it starts away from its goal."""
        end = self._log.last_step_of(decision)
        # The start may be a reset, whose `info` lacks the keys that `compute_reward` reads.
        start = self._log.last_step_of(decision - 1)._replace(info=end.info)
        best_reward = relabeler.goal_reward(start, relabeler.goal_reached_by(start))
        for later_decision in rng.integers(decision, self._last_decision + 1, self._goals_per_decision):
            goal = relabeler.goal_reached_by(self._log.last_step_of(later_decision))
            start_reward = relabeler.goal_reward(start, goal)
            is_idle = start_reward >= best_reward and relabeler.goal_reward(end, goal) >= best_reward
            if is_idle and rng.random() >= _IDLE_SHARE:
                continue
            if not rule.could_start_at(start_reward, best_reward):
                continue
            if playback := relabeler.relabel(goal, self._log, self._outcomes, decision, rule):
                observation, step = playback
                features = np.array([self._observe(observation), self._observe(step.observation)])
                rewards = np.full(1, step.reward, np.float32)
                solved = start_reward < best_reward
                lead_in = self._lead_in(decision, features[0]) if self._history > 1 and decision > 1 else None
                yield Trajectory(
                    self._task, features, action[None], rewards, step.terminated, solved=solved, lead_in=lead_in
                )

    def _lead_in(self, decision: int, relabelled: Floats) -> LeadIn:
        """Return the decisions before this one. The new goal shifts their numbers as it has shifted this one's."""
        first = max(decision - self._history, 0)
        real = self._reader.read_sequence([logged.result.observation for logged in self._log.decisions[first:decision]])
        return LeadIn(real[:-1] + (relabelled - real[-1]), np.array(self._actions[first : decision - 1]))


class _CannotRelabel(Exception):
    """A demonstration cannot have hindsight. The message says why."""


class Recorded:
    """Relabels one task's demonstrations. Their observations must be those of the task's goal layer."""

    # All demonstrations of a task share one relabeler, so this set gives one warning for each task.
    _already_warned: ClassVar[WeakSet[GoalRelabeler]] = WeakSet()

    def __init__(self, relabeler: GoalRelabeler, rule: GoalRule, spec: PolicySpec, task: int) -> None:
        self._relabeler = relabeler
        self._rule = rule
        self._spec = spec
        self._task = task

    def rewards(self, observations: Sequence[Any]) -> np.ndarray | None:
        """Compute the rewards for a file that has none. Return None if the goals alone do not decide them."""
        if self._rule.free_extras:
            return None
        try:
            raw_steps = self._raw_steps(observations)
        except _CannotRelabel:
            return None
        goal_rewards = np.array([self._relabeler.goal_reward(step, step.desired_goal) for step in raw_steps[1:]])
        return np.where(goal_rewards >= self._rule.near, goal_rewards + self._rule.effect.bonus, goal_rewards)

    def relabel(self, episode: Episode, decisions: Floats, count: int, rng: np.random.Generator) -> list[Trajectory]:
        """Return the episode's decisions with `count` later goals each. If that is impossible, warn and return none."""
        try:
            return self._relabel(episode, decisions, count, rng)
        except _CannotRelabel as reason:
            if self._relabeler not in self._already_warned:
                self._already_warned.add(self._relabeler)
                name = self._spec.task_names[self._task]
                log.warning(f"demonstrations of task '{name}' are used without hindsight: {reason}")
            return []

    def _relabel(self, episode: Episode, decisions: Floats, count: int, rng: np.random.Generator) -> list[Trajectory]:
        hindsight = Hindsight(self._task, self._log_of(episode), self._spec, count)
        trajectories, rule = hindsight.relabel(decisions, self._relabeler, self._rule, rng)
        if rule.refusal or not (trajectories or hindsight.explains_any_decision(self._relabeler, rule)):
            raise _CannotRelabel(
                "their rewards, endings or observations are not those that the task gives before its wrappers"
            )
        return trajectories

    def _log_of(self, episode: Episode) -> EpisodeLog:
        """Build the log that a collector would have kept of this episode."""
        raw_steps = self._raw_steps(episode.each_observation())
        repeat = self._spec.acting.action_repeat
        episode_log = EpisodeLog()
        episode_log.raw_steps.append(raw_steps[0])
        episode_log.log_decision(None, 0, Step(self._flat_observation(raw_steps[0]), 0.0))
        for index, (step, reward) in enumerate(zip(raw_steps[1:], episode.rewards, strict=True)):
            is_last = index == len(episode.rewards) - 1
            terminated = is_last and episode.terminated
            truncated = is_last and not episode.terminated
            success = self._rule.is_success(self._relabeler.goal_reward(step, step.desired_goal))
            info = dict.fromkeys(SUCCESS_KEYS, success)
            episode_log.raw_steps.append(RawStep(step.observation, float(reward), terminated, truncated, info))
            if is_last or (index + 1) % repeat == 0:
                first = index - index % repeat  # the step at which this decision began
                mean_reward = episode.rewards[first : index + 1].sum() / repeat
                result = Step(self._flat_observation(step), mean_reward, terminated)
                episode_log.log_decision(episode.actions[first], repeat, result)
        return episode_log

    def _flat_observation(self, step: RawStep) -> np.ndarray:
        return np.asarray(flatten(self._relabeler.space, step.observation))

    def _raw_steps(self, observations: Sequence[Any]) -> list[RawStep]:
        """Turn observations, flat or by key, into raw steps that have no reward and no `info`."""
        space = self._relabeler.space
        if describe(space) != self._spec.spaces.of(self._task).structure:
            raise _CannotRelabel(
                "the task's wrappers change its observations, so the files lack the goals that compute_reward takes"
            )
        by_key = (row if isinstance(row, dict) else unflatten(space, row) for row in observations)
        raw_steps = [RawStep(observation, 0.0, False, False, {}) for observation in by_key]
        try:
            self._relabeler.goal_reward(raw_steps[-1], raw_steps[-1].desired_goal)
        except LookupError as error:
            raise _CannotRelabel(f"the task's compute_reward reads {error} from `info`, which files lack") from None
        return raw_steps
