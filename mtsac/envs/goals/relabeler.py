"""Says what a recorded step would have given towards another goal, on an instance of the task that never runs.

The goal layer's steps are played back with the new goal in them, and the task's own wrappers run over those again.
"""

from collections import deque
from typing import Any

import numpy as np
from gymnasium.spaces import flatten

from mtsac.envs.env import Environment, Step
from mtsac.envs.goals.episode_log import ACHIEVED, DESIRED, EpisodeLog, RawStep, copied, copy_of, goal_layer
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.info_keys import SUCCESS_KEYS, read_success
from mtsac.records.goal_rule import GoalOutcome, GoalRule, difference

Replayed = tuple[np.ndarray, Step]  # the observation before a decision, and what the decision gave


class _EndOfTape(Exception):
    pass


class GoalRelabeler:
    def __init__(self, env: Environment, batched: bool = False) -> None:
        env.reset(seed=0)  # some tasks finish setting themselves up there
        self.batched = batched
        self._env, self._layer, self._ticks = GymEnv(env), goal_layer(env), deque[RawStep]()
        self.space = self._layer.observation_space
        self._goals = self.space[DESIRED]
        self._layer.reset = lambda **_: ((tick := self._next()).observation, tick.info)
        self._layer.step = lambda action: tuple(self._next())

    def value(self, tick: RawStep, goal: Any) -> float:
        achieved, goal, info = copy_of(tick.observation[ACHIEVED]), copy_of(goal), dict(tick.info)
        if self.batched:
            achieved, goal, info = np.asarray(achieved)[None], np.asarray(goal)[None], np.array([info])  # type: ignore[assignment]
        return float(np.asarray(self._layer.compute_reward(achieved, goal, info), float).item())

    def fact(self, before: RawStep, tick: RawStep) -> GoalOutcome:
        old, new = before.observation[DESIRED], tick.observation[DESIRED]
        value, redrawn = self.value(tick, old), not self.same_goal(old, new)
        if redrawn and difference(tick.reward, value) and not difference(tick.reward, self.value(tick, new)):
            value = self.value(tick, new)  # the new goal came before the step, and not after it
        return GoalOutcome(value, difference(tick.reward, value), tick.terminated, redrawn, read_success(tick.info))

    def same_goal(self, one: Any, other: Any) -> bool:
        return np.array_equal(np.asarray(flatten(self._goals, one)), np.asarray(flatten(self._goals, other)))

    def reached(self, tick: RawStep) -> Any:
        """Where the step has led, as a goal."""
        achieved, like = tick.observation[ACHIEVED], tick.observation[DESIRED]
        return np.array(achieved, like.dtype) if isinstance(like, np.ndarray) else achieved

    def repeats(self, tape: EpisodeLog, decision: int, window: int) -> bool | None:
        """Whether the wrappers give what they really gave, from the real steps. None if that cannot be played."""
        first = max(decision - 1 - window, 0)
        ticks = tape.ticks[tape.decisions[first].end : tape.decisions[decision].end + 1]
        replayed = self._play(tape, first, decision, ticks)
        return replayed and agree(replayed, tape, decision)

    def towards(
        self, goal: Any, tape: EpisodeLog, facts: list[GoalOutcome], decision: int, rule: GoalRule
    ) -> Replayed | None:
        """`facts` are those of the tape's steps. None where the rule does not cover one of those that it takes."""
        first = max(decision - 1 - rule.window, 0)
        start = tape.decisions[first].end
        ticks = [tape.ticks[start]._replace(observation=tape.ticks[start].observation | {DESIRED: goal})]
        for index in range(start + 1, tape.decisions[decision].end + 1):
            tick = tape.ticks[index]
            if (fact := rule.predict(facts[index - 1], self.value(tick, goal))) is None:
                return None
            # The episode's own goal is as good a draw as any.
            observation = tick.observation if fact.redrawn else tick.observation | {DESIRED: goal}
            flags = {key: fact.flag for key in SUCCESS_KEYS if key in tick.info}
            ticks.append(RawStep(observation, fact.value + fact.extra, fact.ended, False, tick.info | flags))
            if fact.ended or fact.redrawn:
                break
        return self._play(tape, first, decision, ticks)

    def close(self) -> None:
        self._env.close()

    def _play(self, tape: EpisodeLog, first: int, last: int, ticks: list[RawStep]) -> Replayed | None:
        self._ticks = deque(ticks)
        try:
            before = result = Step(self._env.begin(), 0.0)
            for decision in tape.decisions[first + 1 : last + 1]:
                if result.terminated:
                    return None
                before = result._replace(observation=result.observation.copy())
                result = self._env.step(decision.action, decision.repeat)
        except _EndOfTape:  # the real episode has ended where this one goes on
            return None
        return before.observation, result

    def _next(self) -> RawStep:
        if not self._ticks:
            raise _EndOfTape
        tick = self._ticks.popleft()
        return tick._replace(observation=copied(tick.observation), info=dict(tick.info))


def agree(replayed: Replayed, tape: EpisodeLog, decision: int, observations: bool = True) -> bool:
    (before, step), earlier, real = replayed, tape.decisions[decision - 1].result, tape.decisions[decision].result
    pairs = [(before, earlier.observation), (step.observation, real.observation)] * observations
    same_ending = step.terminated == real.terminated and not difference(step.reward, real.reward)
    return same_ending and all(np.allclose(one, other, rtol=1e-5, atol=1e-7) for one, other in pairs)
