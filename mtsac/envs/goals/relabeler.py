"""Works out what a logged decision would have given with another goal.

The relabeler holds a spare instance of the task, whose simulator never steps. Its goal layer plays back logged raw
steps instead, with the new goal and the predicted reward in them. The task's own wrappers run over those steps as
usual. So a relabelled step is flattened, stacked and rescaled exactly as a real step is.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import flatten

from mtsac.envs.env import Environment, Step
from mtsac.envs.goals.episode_log import DESIRED, EpisodeLog, RawStep, copy_arrays, goal_layer
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.info_keys import SUCCESS_KEYS, read_success
from mtsac.records.goal_rule import GoalOutcome, GoalRule, difference, is_close


class Playback(NamedTuple):
    """One decision, as the wrappers gave it when its raw steps were played back."""

    observation: np.ndarray  # before the decision
    result: Step

    def has_same_reward_and_ending(self, log: EpisodeLog, decision: int) -> bool:
        logged = log.decisions[decision].result
        return self.result.terminated == logged.terminated and is_close(self.result.reward, logged.reward)

    def has_same_observations(self, log: EpisodeLog, decision: int) -> bool:
        pairs = [
            (self.observation, log.decisions[decision - 1].result.observation),
            (self.result.observation, log.decisions[decision].result.observation),
        ]
        # They are nearly always equal, which is much quicker to test.
        return all(
            np.array_equal(played, logged) or np.allclose(played, logged, rtol=1e-5, atol=1e-7)
            for played, logged in pairs
        )


class _OutOfRawSteps(Exception):
    """The wrappers asked for a step after the last one that there is to play back."""


class GoalRelabeler:
    """Computes goal rewards and plays decisions back, for one task. It takes over `env`, which must not be in use."""

    def __init__(self, env: Environment, batched: bool = False) -> None:
        env.reset(seed=0)  # some tasks finish setting themselves up in their first reset
        self.batched = batched  # whether `compute_reward` takes only batches
        self._env = GymEnv(env)
        self._layer = goal_layer(env)
        self.space = self._layer.observation_space
        self._steps_to_play = deque[RawStep]()
        self._layer.reset = self._play_reset
        self._layer.step = self._play_step

    def goal_reward(self, step: RawStep, goal: Any) -> float:
        """Return what the task's `compute_reward` gives this step for this goal."""
        achieved = copy_arrays(step.achieved_goal)
        desired = copy_arrays(goal)
        info: Any = dict(step.info)
        if self.batched:
            achieved = np.asarray(achieved)[None]
            desired = np.asarray(desired)[None]
            info = np.array([info])
        return float(np.asarray(self._layer.compute_reward(achieved, desired, info), float).item())

    def outcome(self, previous: RawStep, step: RawStep) -> GoalOutcome:
        """Split what a real step gave into its goal reward and the rest."""
        goal_reward = self.goal_reward(step, previous.desired_goal)
        goal_changed = not self.same_goal(previous.desired_goal, step.desired_goal)
        if goal_changed and not is_close(step.reward, goal_reward):
            # The task may have drawn its new goal before it computed the reward.
            reward_for_new_goal = self.goal_reward(step, step.desired_goal)
            if is_close(step.reward, reward_for_new_goal):
                goal_reward = reward_for_new_goal
        extra_reward = difference(step.reward, goal_reward)
        return GoalOutcome(goal_reward, extra_reward, step.terminated, goal_changed, read_success(step.info))

    def same_goal(self, goal: Any, other: Any) -> bool:
        space = self.space[DESIRED]
        return np.array_equal(np.asarray(flatten(space, goal)), np.asarray(flatten(space, other)))

    def goal_reached_by(self, step: RawStep) -> Any:
        """Return the step's achieved goal, in the dtype of a desired goal."""
        if isinstance(step.desired_goal, np.ndarray):
            return np.array(step.achieved_goal, step.desired_goal.dtype)
        return step.achieved_goal

    def reproduces(self, log: EpisodeLog, decision: int, window: int) -> bool | None:
        """Return whether playing a decision back unchanged gives what was logged, or None if it cannot be played.

        The playback starts `window` decisions earlier, to fill the memory of wrappers such as a frame stack.
        """
        start = max(decision - 1 - window, 0)
        raw_steps = log.raw_steps[log.decisions[start].last_raw_step : log.decisions[decision].last_raw_step + 1]
        playback = self._play(log, start, decision, raw_steps)
        if playback is None:
            return None
        return playback.has_same_reward_and_ending(log, decision) and playback.has_same_observations(log, decision)

    def relabel(
        self, goal: Any, log: EpisodeLog, outcomes: list[GoalOutcome], decision: int, rule: GoalRule
    ) -> Playback | None:
        """Play a decision back with another goal. Return None if the rule cannot predict one of its raw steps.

        `outcomes[i]` is the real outcome of the step from `log.raw_steps[i]` to the next raw step.
        """
        start = max(decision - 1 - rule.window, 0)
        first_step = log.last_step_of(start)
        raw_steps = [first_step._replace(observation=first_step.observation | {DESIRED: goal})]
        for index in range(log.decisions[start].last_raw_step, log.decisions[decision].last_raw_step):
            step = log.raw_steps[index + 1]
            predicted = rule.predict(outcomes[index], self.goal_reward(step, goal))
            if predicted is None:
                return None
            # Where the task would have drawn a new goal, the episode's real goal stands in for that draw.
            observation = step.observation if predicted.goal_changed else step.observation | {DESIRED: goal}
            reward = predicted.goal_reward + predicted.extra_reward
            info = step.info | {key: predicted.success for key in SUCCESS_KEYS if key in step.info}
            raw_steps.append(RawStep(observation, reward, predicted.terminated, False, info))
            if predicted.terminated or predicted.goal_changed:
                break
        return self._play(log, start, decision, raw_steps)

    def close(self) -> None:
        self._env.close()

    def _play(self, log: EpisodeLog, start: int, decision: int, raw_steps: list[RawStep]) -> Playback | None:
        """Run the wrappers over `raw_steps`, from the end of decision `start` through `decision`.

        Return None if the played episode ends before that decision, or goes on for longer than the raw steps.
        """
        self._steps_to_play = deque(raw_steps)
        try:
            result = Step(self._env.begin(), 0.0)
            observation = result.observation
            for logged in log.decisions[start + 1 : decision + 1]:
                if result.terminated:
                    return None
                observation = result.observation.copy()
                result = self._env.step(logged.action, logged.repeat)
        except _OutOfRawSteps:
            return None
        return Playback(observation, result)

    def _play_reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, _, _, _, info = self._play_step(None)
        return observation, info

    def _play_step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._steps_to_play:
            raise _OutOfRawSteps
        step = self._steps_to_play.popleft()
        return copy_arrays(step.observation), step.reward, step.terminated, step.truncated, dict(step.info)
