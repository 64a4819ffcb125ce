"""Training episodes: one at a time, a decision at a time."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from mtsac.acting.policy import Policy
from mtsac.envs.gym_env import GymEnv
from mtsac.envs.pool import EnvPool
from mtsac.errors import NOT_FAULTS, Unstable, first_line
from mtsac.records.experience import StepCount, Trajectory
from mtsac.records.goal_rule import GoalRule
from mtsac.records.scores import Outcome, Start
from mtsac.replay.episodes import Recorder, decisions_of
from mtsac.replay.hindsight import Hindsight
from mtsac.settings.schema import Config


class Rollout:
    """Steps are recorded until they are taken."""

    def __init__(
        self, task: int, config: Config, pool: EnvPool, policy: Policy, rng: np.random.Generator, relabels: bool = False
    ) -> None:
        self.task = task
        self.steps = self.unreported_steps = 0
        self.terminated = self.done = False
        self._pool, self._policy, self._limit = pool, policy, config.train.episode_steps
        self._ends_at_success = config.only_imitates and config.eval.stop_at_success  # nothing later would count
        self._total_reward = self._earlier_return = 0.0
        self._discount = config.sac.discount
        self._success: bool | None = None
        self._void = self._cut = self._corrected = False
        self._info: dict[str, list[float]] = {key: [] for key in config.log.info}
        self._pays_at_decisions = pool.suite_of[task].pays_at_decisions
        self.background = pool.suite_of[task].background
        goal = pool.suite_of[task].training_goal(rng)
        self._env, self._hindsight = pool.take(task), None
        if relabels and isinstance(self._env, GymEnv):
            self._hindsight = Hindsight(task, self._env.record(), policy.spec.features(task), config.sac.hindsight)
        try:
            self.recorder = Recorder(policy.spec, task, self._env.reset(Start(config.start_seed, goal)))
        except BaseException:
            pool.discard(self._env)
            raise

    def step(self, decision: Any, most_steps: int) -> int:
        """Return the simulator steps taken. One that goes wrong is not recorded, and the episode ends before it."""
        repeat = min(self._policy.spec.acting.action_repeat, self._limit - self.steps, most_steps)
        try:
            if not np.isfinite(decision).all():
                raise Unstable("the policy's action is not finite")
            step = self._env.step(self._policy.to_env(self.task, decision), repeat)
            if corrected := step.executed is not None:
                decision, self._corrected = decisions_of(self._policy.spec, self.task, step.executed).mean(0), True
            # A repeat that a limit cuts short is paid as one that the task's own end does.
            share = 1 if self._pays_at_decisions else repeat / self._policy.spec.acting.action_repeat
            self.recorder.add(decision, step.reward * share, step.observation, corrected)
        except Unstable:
            if self.steps == 0:  # nothing can be learned from such a task, so it counts as failing
                self._pool.discard(self._env)
                raise
            self._void = self.done = True
            return 0
        except BaseException:
            self._pool.discard(self._env)
            raise
        self.steps += step.steps
        self.unreported_steps += step.steps
        self._total_reward += step.reward * repeat
        self._success = self._success or (self._success if step.success is None else step.success)
        self.terminated = step.terminated
        self._cut = self.steps >= self._limit and not (step.terminated or step.truncated)
        self.done = step.terminated or step.truncated or self._cut or (self._ends_at_success and bool(self._success))
        self._note(step.info)
        return step.steps

    def take_span(self) -> StepCount:
        info = {key: math.fsum(values) / len(values) for key, values in self._info.items() if values}
        span = StepCount(self.task, self.unreported_steps, info)
        self.unreported_steps, self._info = 0, {key: [] for key in self._info}
        return span

    def take_trajectory(self) -> Trajectory:
        piece = self.recorder.take(self.terminated, solved=self.done and bool(self._success) and not self._void)
        piece = replace(piece, earlier_return=self._earlier_return)
        for reward in piece.rewards.tolist():
            self._earlier_return = self._discount * self._earlier_return + reward
        return piece

    def in_hindsight(self, rule: GoalRule, rng: np.random.Generator) -> tuple[list[Trajectory], GoalRule]:
        """The recorded steps towards other goals, and the rule with what they have shown."""
        if self._hindsight is None or rule.refusal:
            return [], rule
        try:
            judge = self._pool.judge(self.task, rule.batched)
            return self._hindsight.relabel(np.array(self.recorder.decisions, np.float32), judge, rule, rng)
        except NOT_FAULTS:
            raise
        except Exception as error:
            return [], rule.refused(f"relabelling raised {first_line(error)}")

    def finish(self) -> Outcome:
        self._pool.give_back(self.task, self._env)
        return Outcome(
            self.task,
            self.steps,
            self._total_reward,
            self._success and not (self._void or self._corrected),
            self._void,
            self._cut,
        )

    def _note(self, info: Mapping[str, Any]) -> None:
        for key, values in self._info.items():
            with suppress(KeyError, TypeError, ValueError):  # not in this step, or not a number
                if math.isfinite(value := float(np.mean(info[key]))):
                    values.append(value)
