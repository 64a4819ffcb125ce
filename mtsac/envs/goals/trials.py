"""Finds a task's first goal rule, before the run starts.

A *trial* plays an episode of random actions. It then plays the same actions from the same start, with a goal that the
first episode passed through. Whatever differs between the two episodes was caused by the goal. The second episode
also shows the true answer for each relabelled step of the first, so hindsight is checked against it.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete
from msgspec.structs import replace

from mtsac.envs.env import Environment, Step, close_quietly
from mtsac.envs.goals.aiming import goal_in_attributes, goal_in_calls
from mtsac.envs.goals.episode_log import ACHIEVED, DESIRED, EpisodeLog, goal_layer
from mtsac.envs.goals.relabeler import GoalRelabeler
from mtsac.envs.gym_env import GymEnv
from mtsac.errors import NOT_FAULTS, first_line
from mtsac.records.goal_rule import Effect, GoalOutcome, GoalRule, difference
from mtsac.records.scores import Start
from mtsac.spaces.action_tree import mixed_tree
from mtsac.spaces.structure import describe
from mtsac.spaces.task_spaces import TaskActions

_EPISODES = 6
_DECISIONS = 20  # in each episode
_WINDOWS = 0, 1, 2, 4, 8, 12  # all are below `_DECISIONS`, or a wrapper that remembers the whole episode would pass
_TOLERATED_SHARE = 0.1  # of decisions that the wrappers do not reproduce. Hindsight skips such decisions.


class _PlayedEpisode(NamedTuple):
    log: EpisodeLog
    outcomes: list[GoalOutcome]  # one for each raw step after the reset

    def outcomes_of(self, decision: int) -> list[GoalOutcome]:
        decisions = self.log.decisions
        return self.outcomes[decisions[decision - 1].last_raw_step : decisions[decision].last_raw_step]


class _Trial(NamedTuple):
    """Two episodes with the same start and the same actions, and different goals."""

    original: _PlayedEpisode  # with the goal that the task drew
    forced: _PlayedEpisode  # with `goal`
    goal: Any


def find_goal_rule(make: Callable[[], Environment], action_repeat: int, bounds: TaskActions) -> GoalRule:
    """Run the trials on new instances of a task. The rule holds a refusal if the task cannot have hindsight."""
    with ExitStack() as stack:
        env = make()
        stack.callback(close_quietly, env)
        layer = goal_layer(env)
        if layer is None:
            return GoalRule().refused(
                "it has no compute_reward(achieved_goal, desired_goal, info) method, which hindsight calls to get "
                "the reward for another goal"
            )
        spare_env = make()
        stack.callback(close_quietly, spare_env)
        try:
            if describe(layer.observation_space[ACHIEVED]) != describe(layer.observation_space[DESIRED]):
                return GoalRule().refused("its achieved_goal and its desired_goal have different spaces")
            return _TrialRunner(env, GoalRelabeler(spare_env), action_repeat, bounds).find_rule()
        except NOT_FAULTS:
            raise
        except Exception as error:
            return GoalRule().refused(f"trying it with other goals raised {first_line(error)}")


class _TrialRunner:
    def __init__(self, env: Environment, relabeler: GoalRelabeler, action_repeat: int, bounds: TaskActions) -> None:
        self._env = GymEnv(env)
        self._layer = goal_layer(env)
        self._action_space = env.action_space
        self._relabeler = relabeler
        self._action_repeat = action_repeat
        self._bounds = bounds
        self._rng = np.random.default_rng(0)

    def find_rule(self) -> GoalRule:
        episodes, trials = self._play_trials()
        window = self._find_window(episodes)
        if window is None:
            return GoalRule().refused("its wrappers are random, remember too much, or read the running task")
        rule = GoalRule(window=window, batched=self._relabeler.batched, tried=bool(trials))
        if trials:
            for trial in trials:
                rule = _with_effects_of(trial, rule)
            rule = self._check_relabelling(rule, trials)
        return _with_real_steps(rule, episodes)

    def _play_trials(self) -> tuple[list[_PlayedEpisode], list[_Trial]]:
        """Play each episode with the task's own goal, then with its last state and a random state as the goal."""
        episodes, trials = [], []
        for seed in range(_EPISODES):
            actions = self._random_actions()
            original = self._play(seed, actions, nullcontext())
            if original is None:
                continue
            episodes.append(original)
            last = len(original.outcomes)
            for index in sorted({last, int(self._rng.integers(1, last + 1))}):
                goal = self._relabeler.goal_reached_by(original.log.raw_steps[index])
                if forced := self._play_with_goal(original, seed, actions, goal):
                    trials.append(_Trial(original, forced, goal))
        return episodes, trials

    def _random_actions(self) -> list[Any]:
        """Draw one episode's actions. They lean one way, so that the episode travels, and may run into a wall."""
        space = self._action_space
        if isinstance(space, Discrete):
            probabilities = self._rng.dirichlet(np.ones(space.n))
            return list((space.start + self._rng.choice(space.n, _DECISIONS, p=probabilities)).tolist())
        low, high = np.array(self._bounds.low), np.array(self._bounds.high)
        centre = self._rng.uniform(0, 1, len(low))
        fractions = (centre + self._rng.uniform(-0.4, 0.4, (_DECISIONS, len(low)))).clip(0, 1)
        actions = low + fractions * (high - low)
        if tree := mixed_tree(space):
            return list(np.where(tree.is_choice, actions.round(), actions))
        return list(actions.reshape(_DECISIONS, *space.shape or ()).astype(space.dtype))

    def _play(self, seed: int, actions: list[Any], forcing: AbstractContextManager[Any]) -> _PlayedEpisode | None:
        """Play and log an episode inside the context `forcing`. Return None if the task raises."""
        log = EpisodeLog()
        with forcing, log.logging_steps_of(self._layer):
            try:
                log.log_decision(None, 0, Step(self._env.reset(Start(0, seed)), 0.0))
                for action in actions:
                    step = self._env.step(action, self._action_repeat)
                    log.log_decision(action, self._action_repeat, step)
                    if step.terminated or step.truncated:
                        break
            except NOT_FAULTS:
                raise
            except Exception:  # one bad episode proves nothing. The run itself counts and reports such faults.
                return None
        if not self._relabeler.batched:
            try:
                self._relabeler.goal_reward(log.raw_steps[-1], log.raw_steps[-1].desired_goal)
            except (ValueError, IndexError, TypeError):  # tasks written for Stable-Baselines3 may take only batches
                self._relabeler.batched = True
        outcomes = [self._relabeler.outcome(previous, step) for previous, step in itertools.pairwise(log.raw_steps)]
        return _PlayedEpisode(log, outcomes)

    def _play_with_goal(
        self, original: _PlayedEpisode, seed: int, actions: list[Any], goal: Any
    ) -> _PlayedEpisode | None:
        """Play an episode again with `goal`. Return None if the task ignores the goal, or takes another path."""
        same_goal = self._relabeler.same_goal
        for force_goal in (goal_in_attributes, goal_in_calls):
            forced = self._play(seed, actions, force_goal(self._layer, goal))
            if forced is None:
                continue
            step_pairs = zip(original.log.raw_steps[1:], forced.log.raw_steps[1:], strict=False)
            takes_same_path = all(same_goal(old.achieved_goal, new.achieved_goal) for old, new in step_pairs)
            reacts_to_goal = any(
                bool(old.success) != bool(new.success) or old.terminated != new.terminated
                for old, new in zip(original.outcomes, forced.outcomes, strict=False)
            )
            # `goal_in_calls` writes the goal into the observations itself, so seeing it there would prove nothing.
            observes_goal = force_goal is goal_in_attributes and same_goal(forced.log.raw_steps[1].desired_goal, goal)
            if takes_same_path and (observes_goal or reacts_to_goal):
                return forced
        return None

    def _find_window(self, episodes: list[_PlayedEpisode]) -> int | None:
        """Return the smallest window with which playback reproduces the most decisions, or None if too many fail."""
        decisions = [(episode.log, index) for episode in episodes for index in range(1, len(episode.log.decisions))]
        failures = {}
        for window in _WINDOWS:
            failures[window] = sum(self._relabeler.reproduces(log, index, window) is False for log, index in decisions)
            if not failures[window]:
                break
        best_window = min(failures, key=failures.__getitem__)
        return best_window if failures[best_window] <= _TOLERATED_SHARE * len(decisions) else None

    def _check_relabelling(self, rule: GoalRule, trials: list[_Trial]) -> GoalRule:
        """Relabel each original episode with its trial's goal, and compare the result with the forced episode.

        The relabelling assumes that extra rewards and endings are the same for every goal. The returned rule keeps
        each of these two assumptions only if some step put it to the test, and no step contradicted it.
        """
        assuming_rule = replace(rule, free_extras=True, free_endings=True)
        extras_agreed: set[bool] = set()
        endings_agreed: set[bool] = set()
        for original, forced, goal in trials:
            for decision in range(1, min(len(original.log.decisions), len(forced.log.decisions))):
                old, new = original.outcomes_of(decision), forced.outcomes_of(decision)
                goal_changed = any(outcome.goal_changed for outcome in new)
                playback = self._relabeler.relabel(goal, original.log, original.outcomes, decision, assuming_rule)
                if (
                    playback
                    and self._relabeler.reproduces(original.log, decision, rule.window)
                    and not (goal_changed and rule.moves_on)
                ):
                    # A newly drawn goal is random, so the observations that hold it cannot be compared.
                    same_observations = goal_changed or playback.has_same_observations(forced.log, decision)
                    same_result = playback.has_same_reward_and_ending(forced.log, decision)
                    has_ending = old[-1].terminated
                    needs_assumption = has_ending or any(outcome.extra_reward for outcome in old)
                    # A wrong assumption can explain a wrong reward or ending, but nothing else that is wrong.
                    if not (same_observations if same_result else needs_assumption):
                        return rule.refused("its observations or its wrappers depend on the goal beyond desired_goal")
                    # A right result is evidence only if the new goal changed the reward of a step away from the goal.
                    goal_matters = old[-1].goal_reward != new[-1].goal_reward and old[-1].goal_reward < rule.near
                    if needs_assumption and (goal_matters or not same_result):
                        (endings_agreed if has_ending else extras_agreed).add(same_result)
                if goal_changed:
                    break
        if False in extras_agreed:
            return rule.refused("its reward depends on the goal in a way that compute_reward does not show")
        return replace(rule, free_extras=extras_agreed == {True}, free_endings=endings_agreed == {True})


def _with_effects_of(trial: _Trial, rule: GoalRule) -> GoalRule:
    """Add to the rule what the forced goal changed at each step, up to where the two episodes stop being comparable."""
    was_at_goal = False
    for original, forced in zip(trial.original.outcomes, trial.forced.outcomes, strict=False):
        if was_at_goal and forced.goal_changed and not original.goal_changed:
            return replace(rule, moves_on=True)
        if original.terminated or original.goal_changed:
            break
        # The original step is a baseline only if its own goal is farther away than the forced goal, and not reached.
        if forced.goal_reward >= original.goal_reward and not original.success:
            bonus = difference(forced.extra_reward, original.extra_reward)
            effect = Effect(forced.terminated, bonus, forced.goal_changed)
            if effect != Effect():
                rule = rule.with_effect_at(forced.goal_reward, effect)
            else:
                rule = replace(rule, stays=rule.stays or bool(forced.success)).with_no_effect_at(forced.goal_reward)
        if forced.success:
            rule = replace(rule, flagged=min(rule.flagged, forced.goal_reward))
        if forced.goal_changed:
            break
        was_at_goal = bool(forced.success)
    return rule


def _with_real_steps(rule: GoalRule, episodes: list[_PlayedEpisode]) -> GoalRule:
    """Add the original episodes' steps to the rule. Refuse the task if the rule then explains none of them."""
    outcomes = [outcome for episode in episodes for outcome in episode.outcomes]
    for outcome in outcomes:
        rule = rule.with_real_step(outcome)
    if outcomes and not any(rule.predict(outcome, outcome.goal_reward) for outcome in outcomes):
        return rule.refused("its reward is not that of compute_reward, and it cannot be tried with other goals")
    return rule
