"""Hindsight replay (Andrychowicz et al., 2017): each step again, towards goals that its episode went on to reach."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import flatten, unflatten

from mtsac.envs.env import Step
from mtsac.envs.goals.episode_log import DESIRED, EpisodeLog, RawStep
from mtsac.envs.goals.relabeler import GoalRelabeler
from mtsac.envs.info_keys import SUCCESS_KEYS
from mtsac.records.experience import Trajectory
from mtsac.records.goal_rule import GoalOutcome, GoalRule
from mtsac.records.spec import PolicySpec
from mtsac.replay.episodes import Episode
from mtsac.spaces.features import Floats
from mtsac.spaces.structure import describe

# Of the steps that start and end at their new goal. Where an object is rarely moved, nearly all do, and teach the
# policy to keep away from it. A few are needed, to show what it is worth to have arrived.
_IDLE_SHARE = 0.1


class Hindsight:
    """Serves one episode, piece by piece."""

    def __init__(self, task: int, tape: EpisodeLog, observe: Callable[[np.ndarray], Floats], count: int) -> None:
        self._task, self._tape, self._observe, self._count = task, tape, observe, count
        self._facts: list[GoalOutcome] = []
        self._done = 0

    def relabel(
        self, actions: Floats, judge: GoalRelabeler, rule: GoalRule, rng: np.random.Generator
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
        self, decision: int, action: Floats, judge: GoalRelabeler, rule: GoalRule, rng: np.random.Generator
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


class Recorded:
    """The same for episodes from a file, where those hold the very observations of the task's goal layer."""

    def __init__(self, judge: GoalRelabeler, rule: GoalRule, spec: PolicySpec, task: int) -> None:
        self._judge, self._rule, self._spec, self._task = judge, rule, spec, task

    def rewards(self, observations: Sequence[Any]) -> np.ndarray | None:
        if not (ticks := self._ticks(observations)) or self._rule.free_extras:
            return None
        values = np.array([self._judge.value(tick, tick.observation[DESIRED]) for tick in ticks[1:]])
        return np.where(values >= self._rule.near, values + self._rule.effect.bonus, values)

    def relabel(self, episode: Episode, decisions: Floats, count: int, rng: np.random.Generator) -> list[Trajectory]:
        if not (ticks := self._ticks(episode.observations)):
            return []
        tape, repeat, rule, last = EpisodeLog(), self._spec.acting.action_repeat, self._rule, len(ticks) - 1
        flat = [np.asarray(flatten(self._judge.space, tick.observation)) for tick in ticks]
        tape.ticks.append(ticks[0])
        tape.note(None, 0, Step(flat[0], 0.0))
        for step, (tick, reward) in enumerate(zip(ticks[1:], episode.rewards, strict=True), 1):
            flag = self._judge.value(tick, tick.observation[DESIRED]) >= min(rule.flagged, rule.near)
            ended, cut = step == last and episode.terminated, step == last and not episode.terminated
            tape.ticks.append(RawStep(tick.observation, float(reward), ended, cut, dict.fromkeys(SUCCESS_KEYS, flag)))
            if step % repeat == 0 or step == last:
                first = (step - 1) // repeat * repeat
                tape.note(
                    episode.actions[first], repeat, Step(flat[step], episode.rewards[first:step].sum() / repeat, ended)
                )
        return Hindsight(self._task, tape, self._spec.features(self._task), count).relabel(
            decisions, self._judge, rule, rng
        )[0]

    def _ticks(self, observations: Sequence[Any]) -> list[RawStep]:
        """None at all where a wrapper changes the observations, or `compute_reward` reads what no file keeps."""
        space = self._judge.space
        if describe(space) != self._spec.spaces.of(self._task).structure:
            return []
        parts = (one if isinstance(one, dict) else unflatten(space, one) for one in observations)
        ticks = [RawStep(one, 0.0, False, False, {}) for one in parts]
        try:
            self._judge.value(ticks[-1], ticks[-1].observation[DESIRED])
        except LookupError:
            return []
        return ticks
