"""A goal rule records what is known about how a task's steps depend on the goal.

Hindsight stores a step again with another goal. It needs the reward and the ending that the task would then have
given. `compute_reward` gives only a part of that, which we call the step's *goal reward*. Many tasks do more when the
goal is reached: they end the episode, pay a bonus, or draw a new goal. We call that the goal's *effect*.

The rule sorts steps by their goal reward:

    goal reward <= far          the goal has no effect
    far < goal reward < near    not known yet, so hindsight skips the step
    near <= goal reward         the goal has its effect

For example, a task pays -1 a step, and ends with 0 at the goal. Its rule has far = -1, near = 0 and an effect that
`ends`. Trials before the run give the first rule, and each real step can add to it. If the steps contradict each
other, the rule holds a refusal, and the task trains without hindsight.
"""

import math
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

_NOT_SEEN = 1e300  # stands for infinity, which JSON cannot hold
_LONGEST_REFUSAL = 1000


class GoalOutcome(NamedTuple):
    """What one step gave, split into the part that `compute_reward` explains and the rest."""

    goal_reward: float
    extra_reward: float  # the step's whole reward minus its goal reward
    terminated: bool
    goal_changed: bool  # the task drew a new goal at this step
    success: bool | None  # None if the task reports no success


class Effect(Struct, frozen=True):
    """What a task does when its goal is reached, besides paying the goal reward. The default is nothing."""

    ends: bool = False
    bonus: float = 0.0
    redraws: bool = False  # the task draws a new goal

    def is_like(self, other: "Effect") -> bool:
        """Return whether the two effects are equal, apart from rounding in the bonus."""
        return self.ends == other.ends and self.redraws == other.redraws and is_close(self.bonus, other.bonus)


class GoalRule(Struct, frozen=True, kw_only=True):
    """What is known about one task's goals. Rules are saved with a run, and sent between trainer and collectors."""

    far: float = -_NOT_SEEN  # the highest goal reward at which the goal had no effect
    near: float = _NOT_SEEN  # the lowest goal reward at which the goal had its effect
    effect: Effect = Effect()
    flagged: float = _NOT_SEEN  # the lowest goal reward at which the task reported a success
    stays: bool = False  # the task has reported a success that had no effect

    # The trials before the run set the following fields. They play the same actions towards two different goals.
    tried: bool = False  # the trials were able to give the task another goal
    free_extras: bool = False  # extra rewards, such as a control cost, are the same for every goal
    free_endings: bool = False  # endings away from the goal, such as a crash, are the same for every goal
    moves_on: bool = False  # the task draws a new goal one step after the goal was reached
    window: int = 0  # how many earlier decisions the task's wrappers remember: 2 for a stack of three frames
    batched: bool = False  # `compute_reward` takes only batches

    refusal: Annotated[str, Meta(max_length=_LONGEST_REFUSAL)] | None = None  # why no step can be relabelled

    @property
    def knows_arrival(self) -> bool:
        """Return whether a trial or a real step has shown what the task does when its goal is reached."""
        return self.tried or self.stays or self._has_seen_effect

    def refused(self, reason: str) -> "GoalRule":
        """Return the rule with hindsight switched off for this reason. An earlier reason is kept."""
        return replace(self, refusal=self.refusal or reason[:_LONGEST_REFUSAL])

    def with_no_effect_at(self, goal_reward: float) -> "GoalRule":
        """Return the rule after a step at which the goal had no effect."""
        if goal_reward > self.far:
            return replace(self, far=goal_reward)._refused_if_contradictory()
        return self

    def with_effect_at(self, goal_reward: float, effect: Effect) -> "GoalRule":
        """Return the rule after a step at which the goal had this effect."""
        if self._has_seen_effect and not effect.is_like(self.effect):
            return self.refused(
                "its reward or its ending depends on the goal in a way that compute_reward does not show"
            )
        return replace(self, near=min(self.near, goal_reward), effect=effect)._refused_if_contradictory()

    def with_real_step(self, step: GoalOutcome) -> "GoalRule":
        """Return the rule with what a real step shows."""
        rule = self
        if step.success and step.goal_reward < rule.flagged:
            rule = replace(rule, flagged=step.goal_reward)

        has_unexplained_reward = step.extra_reward and not rule.free_extras
        if not (step.terminated or step.goal_changed or has_unexplained_reward):
            if rule.free_extras and rule.effect.bonus and step.success is not False:
                return rule  # the step shows nothing, since a bonus may be hidden in its extra reward
            if step.success:
                rule = replace(rule, stays=True)
            return rule.with_no_effect_at(step.goal_reward)

        # Something happened at this step. It counts as the goal's effect only if the goal can have caused it.
        if not step.success or (rule.stays and step.goal_reward <= rule.far):
            return rule
        bonus = rule.effect.bonus if rule.free_extras else step.extra_reward
        effect = Effect(step.terminated, bonus, step.goal_changed)
        if rule.tried and rule._has_seen_effect and not effect.is_like(rule.effect):
            return rule  # the trials know the effect, so something else happened too, such as a crash
        return rule.with_effect_at(step.goal_reward, effect)

    def merged(self, other: "GoalRule") -> "GoalRule":
        """Return the rule with what another collector's copy of it has learned."""
        rule = replace(self, flagged=min(self.flagged, other.flagged), stays=self.stays or other.stays)
        if other.refusal:
            rule = rule.refused(other.refusal)
        rule = rule.with_no_effect_at(other.far)
        return rule.with_effect_at(other.near, other.effect) if other._has_seen_effect else rule

    def is_success(self, goal_reward: float) -> bool:
        """Return whether a step with this goal reward is known to reach its goal."""
        return goal_reward >= min(self.flagged, self.near)

    def could_start_at(self, goal_reward: float, best_reward: float) -> bool:
        """Return whether a real step can start from a state with this goal reward.

        No real step starts at a goal that ends the episode, or that is replaced once it is reached.
        `best_reward` is the goal reward for being exactly at the goal.
        """
        if self.effect.ends or self.effect.redraws:
            return goal_reward <= self.far
        return not (self.moves_on and goal_reward >= min(best_reward, self.flagged))

    def predict(self, step: GoalOutcome, goal_reward: float) -> GoalOutcome | None:
        """Predict the outcome of a real step under another goal, which gives it this goal reward.

        Return None if the rule does not know the outcome.
        """
        if self.far < step.goal_reward < self.near or self.far < goal_reward < self.near:
            return None
        old_effect = self._effect_at(step.goal_reward)
        new_effect = self._effect_at(goal_reward)

        # Take the old goal's effect out of the step. What remains must be known to be the same for every goal.
        extra_reward = difference(step.extra_reward, old_effect.bonus)
        terminated = step.terminated and not old_effect.ends
        if terminated:
            is_same_for_every_goal = self.free_endings and not step.success
        else:
            is_same_for_every_goal = self.free_extras or not extra_reward
        if not is_same_for_every_goal or step.goal_changed != old_effect.redraws:
            return None

        return GoalOutcome(
            goal_reward,
            extra_reward + new_effect.bonus,
            terminated or new_effect.ends,
            new_effect.redraws,
            self.is_success(goal_reward),
        )

    @property
    def _has_seen_effect(self) -> bool:
        return self.near < _NOT_SEEN

    def _effect_at(self, goal_reward: float) -> Effect:
        return self.effect if goal_reward >= self.near else Effect()

    def _refused_if_contradictory(self) -> "GoalRule":
        if self.far < self.near:
            return self
        return self.refused("what happens at the goal depends on more than the value that compute_reward gives")


def is_close(reward: float, other: float) -> bool:
    """Return whether two rewards differ by no more than rounding."""
    return math.isclose(reward, other, rel_tol=1e-5, abs_tol=1e-6)


def difference(reward: float, other: float) -> float:
    """Return `reward - other`, or exactly zero if they differ by no more than rounding."""
    return 0.0 if is_close(reward, other) else reward - other
