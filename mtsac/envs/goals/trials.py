"""Finds out, before a run, what a goal task really does at other goals: it plays episodes again towards them."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from mtsac.envs.env import Environment, close_quietly
from mtsac.envs.goals.aiming import overwritten, redirected
from mtsac.envs.goals.episode_log import ACHIEVED, DESIRED, EpisodeLog, goal_layer
from mtsac.envs.goals.relabeler import GoalRelabeler, agree
from mtsac.envs.gym_env import GymEnv
from mtsac.errors import NOT_FAULTS, first_line
from mtsac.records.goal_rule import Effect, GoalOutcome, GoalRule, difference
from mtsac.records.scores import Start
from mtsac.spaces.structure import describe

_EPISODES, _DECISIONS = 6, 20
_WINDOWS = 0, 1, 2, 4, 8, 12  # short of `_DECISIONS`, or a wrapper that remembers all would pass


class _Episode(NamedTuple):
    tape: EpisodeLog
    facts: list[GoalOutcome]


class _Twin(NamedTuple):
    """An episode, and the same actions from the same start towards another goal."""

    real: _Episode
    aimed: _Episode
    goal: Any


def find_goal_rule(make: Callable[[], Environment], repeat: int, low: np.ndarray, high: np.ndarray) -> GoalRule:
    """The policy holds its actions for `repeat` steps, and keeps them within `low` and `high`."""
    with ExitStack() as stack:
        scratch, idle = make(), make()
        for env in (scratch, idle):
            stack.callback(close_quietly, env)
        try:
            spaces = goal_layer(scratch).observation_space
            if describe(spaces[ACHIEVED]) != describe(spaces[DESIRED]):
                return GoalRule().refused("its achieved_goal and its desired_goal have unlike spaces")
            return _Trials(scratch, idle, repeat, low, high).rule()
        except NOT_FAULTS:
            raise
        except Exception as error:
            return GoalRule().refused(f"trying it towards other goals raised {first_line(error)}")


class _Trials:
    def __init__(self, scratch: Environment, idle: Environment, repeat: int, low: np.ndarray, high: np.ndarray) -> None:
        self._layer, self._judge, self._env = goal_layer(scratch), GoalRelabeler(idle), GymEnv(scratch)
        self._repeat, self._space = repeat, scratch.action_space
        self._low, self._high = low, high
        self._rng = np.random.default_rng(0)

    def rule(self) -> GoalRule:
        episodes, twins = [], list[_Twin]()
        for seed in range(_EPISODES):
            with suppress(_Faulty):
                episodes.append(real := self._play(seed, actions := self._actions()))
                last = len(real.facts)
                for at in sorted({last, int(self._rng.integers(1, last + 1))}):
                    twins += self._twin(real, seed, actions, self._judge.reached(real.tape.ticks[at]))
        if (window := self._window(episodes)) is None:
            return GoalRule().refused("its wrappers are random, remember too much, or read the running task")
        rule = GoalRule(window=window, batched=self._judge.batched)
        if twins:
            rule = self._checked(self._effects(replace(rule, tried=True), twins), twins)
        return _after(rule, episodes)

    def _actions(self) -> list[np.ndarray]:
        """They drift one way, so that an episode gets somewhere, and into a wall too."""
        shares = self._rng.uniform(0, 1, len(self._low)) + self._rng.uniform(-0.4, 0.4, (_DECISIONS, len(self._low)))
        actions = self._low + shares.clip(0, 1) * (self._high - self._low)
        return list(actions.reshape(_DECISIONS, *self._space.shape or ()).astype(self._space.dtype))

    def _play(self, seed: int, actions: list[np.ndarray], aim: Any = None) -> _Episode:
        with aim or nullcontext(), (tape := EpisodeLog()).listening(self._layer):
            self._env.tape = tape
            try:
                self._env.reset(Start(0, seed))
                for action in actions:
                    if (step := self._env.step(action, self._repeat)).terminated or step.truncated:
                        break
            except NOT_FAULTS:
                raise
            except Exception as error:  # one bad episode proves nothing: the run counts and shows such faults
                raise _Faulty from error
        if not self._judge.batched:
            try:
                self._judge.value(tape.ticks[-1], tape.ticks[-1].observation[DESIRED])
            except (ValueError, IndexError, TypeError):  # as in tasks that were made for Stable-Baselines3
                self._judge.batched = True
        return _Episode(tape, list(itertools.starmap(self._judge.fact, itertools.pairwise(tape.ticks))))

    def _twin(self, real: _Episode, seed: int, actions: list[np.ndarray], goal: Any) -> Iterator[_Twin]:
        """Nothing, if the task cannot be given the goal, or does not take the same path again."""
        same = self._judge.same_goal
        for aim in (overwritten, redirected):
            with suppress(_Faulty):
                aimed = self._play(seed, actions, aim(self._layer, goal))
                pairs = list(zip(real.tape.ticks, aimed.tape.ticks, strict=False))[1:]
                on_path = all(same(one.observation[ACHIEVED], two.observation[ACHIEVED]) for one, two in pairs)
                facts = zip(real.facts, aimed.facts, strict=False)
                noticed = any((bool(one.flag), one.ended) != (bool(two.flag), two.ended) for one, two in facts)
                shown = aim is overwritten and same(aimed.tape.ticks[1].observation[DESIRED], goal)
                if on_path and (shown or noticed):
                    yield _Twin(real, aimed, goal)
                    return

    def _window(self, episodes: list[_Episode]) -> int | None:
        """The least that repeats the most real steps."""
        steps = [(one.tape, decision) for one in episodes for decision in range(1, len(one.tape.decisions))]
        failures = {}
        for window in _WINDOWS:
            failures[window] = sum(self._judge.repeats(*step, window) is False for step in steps)
            if not failures[window]:
                break
        window = min(failures, key=failures.__getitem__)
        return window if failures[window] <= len(steps) / 10 else None

    def _effects(self, rule: GoalRule, twins: list[_Twin]) -> GoalRule:
        for twin in twins:
            arrived = False
            for real, aimed in zip(twin.real.facts, twin.aimed.facts, strict=False):
                if aimed.redrawn and arrived and not real.redrawn:
                    rule = replace(rule, moves_on=True)
                    break
                if real.ended or real.redrawn:
                    break
                if aimed.value >= real.value and not real.flag:
                    effect = Effect(aimed.ended, difference(aimed.extra, real.extra), aimed.redrawn)
                    if effect != Effect():
                        rule = rule.with_effect_at(aimed.value, effect)
                    else:
                        rule = replace(rule, stays=rule.stays or bool(aimed.flag)).with_no_effect_at(aimed.value)
                if aimed.flag:
                    rule = replace(rule, flagged=min(rule.flagged, aimed.value))
                if aimed.redrawn:
                    break
                arrived = bool(aimed.flag)
        return rule

    def _checked(self, rule: GoalRule, twins: list[_Twin]) -> GoalRule:
        """Hold what hindsight would store against what really happened."""
        hopeful = replace(rule, free_extras=True, free_endings=True)
        verdicts: dict[str, set[bool]] = {"free_extras": set(), "free_endings": set()}
        for real, aimed, goal in twins:
            for decision in range(1, min(len(real.tape.decisions), len(aimed.tape.decisions))):
                start, end = (one.end for one in real.tape.decisions[decision - 1 : decision + 1])
                old, new = real.facts[start:end], aimed.facts[start:end]
                redrawn = any(fact.redrawn for fact in new)
                replayed = self._judge.towards(goal, real.tape, real.facts, decision, hopeful)
                if (
                    replayed
                    and self._judge.repeats(real.tape, decision, rule.window)
                    and not (redrawn and rule.moves_on)
                ):
                    agrees = agree(replayed, aimed.tape, decision, observations=not redrawn)
                    kind = "free_endings" if old[-1].ended else "free_extras" if any(f.extra for f in old) else None
                    if not agrees and (kind is None or agree(replayed, aimed.tape, decision, observations=False)):
                        return rule.refused("its observations or its wrappers depend on the goal beyond desired_goal")
                    if kind and (not agrees or (old[-1].value != new[-1].value and old[-1].value < rule.near)):
                        verdicts[kind].add(agrees)
                if redrawn:
                    break
        if False in verdicts["free_extras"]:
            return rule.refused("its reward depends on the goal in a way that compute_reward does not show")
        return replace(rule, **{kind: found == {True} for kind, found in verdicts.items()})


class _Faulty(Exception):
    """The task raised."""


def _after(rule: GoalRule, episodes: list[_Episode]) -> GoalRule:
    facts = [fact for episode in episodes for fact in episode.facts]
    for fact in facts:
        rule = rule.after(fact)
    if facts and not any(rule.predict(fact, fact.value) for fact in facts):
        return rule.refused("its reward is not that of compute_reward, and it cannot be tried towards other goals")
    return rule
