"""Hindsight replay (Andrychowicz et al., 2017): each step again, towards goals that its episode went on to reach."""

from collections.abc import Callable, Iterator

import numpy as np

from mtsac.core.experience import Trajectory
from mtsac.core.features import Floats
from mtsac.core.goal_rule import Fact, GoalRule
from mtsac.suites.judge import Judge
from mtsac.suites.tape import Tape

# Of the steps that start and end at their new goal. Where an object is rarely moved, nearly all do, and teach the
# policy to keep away from it. A few are needed, to show what it is worth to have arrived.
_IDLE_SHARE = 0.1


class Hindsight:
    """Serves one episode, piece by piece."""

    def __init__(self, task: int, tape: Tape, observe: Callable[[np.ndarray], Floats], count: int) -> None:
        self._task, self._tape, self._observe, self._count = task, tape, observe, count
        self._facts: list[Fact] = []
        self._done = 0

    def relabel(
        self, actions: Floats, judge: Judge, rule: GoalRule, rng: np.random.Generator
    ) -> tuple[list[Trajectory], GoalRule]:
        """Of the decisions since the last call: one-step trajectories, and the rule with what those have shown."""
        tape, facts = self._tape, self._facts
        decisions = range(self._done + 1, self._done + len(actions) + 1)
        for index in range(len(facts), tape.decisions[decisions[-1]].end):
            facts.append(judge.fact(*tape.ticks[index : index + 2]))
            rule = rule.after(facts[-1])
        self._done, rows = decisions[-1], list[Trajectory]()
        for decision, action in zip(decisions, actions, strict=True):
            if judge.repeats(tape, decision, rule.window) is not False:
                rows += self._towards_later_goals(decision, action, judge, rule, rng)
            elif facts[tape.decisions[decision].end - 1].flag:
                rule = rule.refused("its wrappers do something at the goal that cannot be played again")
        return [] if rule.refusal else rows, rule

    def _towards_later_goals(
        self, decision: int, action: Floats, judge: Judge, rule: GoalRule, rng: np.random.Generator
    ) -> Iterator[Trajectory]:
        """One counts as solved if its goal was still to be reached."""
        tape = self._tape
        start, end = (tape.ticks[one.end] for one in tape.decisions[decision - 1 : decision + 1])
        start = start._replace(info=end.info)  # a reset's has none of the keys that compute_reward may read
        best = judge.value(start, judge.reached(start))
        for later in rng.integers(decision, self._done + 1, self._count):
            goal = judge.reached(tape.ticks[tape.decisions[later].end])
            before = judge.value(start, goal)
            if before >= best and judge.value(end, goal) >= best and rng.random() >= _IDLE_SHARE:
                continue
            if rule.could_start_at(before, best) and (found := judge.towards(goal, tape, self._facts, decision, rule)):
                observation, step = found
                features = np.array([self._observe(observation), self._observe(step.observation)])
                reward = np.full(1, step.reward, np.float32)
                yield Trajectory(self._task, features, action[None], reward, step.terminated, solved=before < best)
