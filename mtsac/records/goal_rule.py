"""What is known of how a task's steps depend on their goal. Hindsight keeps only the steps that this covers.

`compute_reward` gives each step a *value* for a goal. Up to `far`, the goal does nothing else. From `near` on, it has
an *effect*: the episode ends, a bonus is paid, or a new goal is drawn. Between the two, nothing is known yet.
"""

import math
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

_UNSEEN = 1e300  # finite, so that it can be saved as JSON


class GoalOutcome(NamedTuple):
    """One real step, beside what `compute_reward` says of it."""

    value: float
    extra: float  # its reward, less its value
    ended: bool
    redrawn: bool  # it has left another goal
    flag: bool | None  # of success


class Effect(Struct, frozen=True):
    ends: bool = False
    bonus: float = 0.0
    redraws: bool = False

    def is_like(self, other: "Effect") -> bool:
        return (self.ends, self.redraws) == (other.ends, other.redraws) and not difference(self.bonus, other.bonus)


class GoalRule(Struct, frozen=True, kw_only=True):
    far: float = -_UNSEEN
    near: float = _UNSEEN
    effect: Effect = Effect()
    flagged: float = _UNSEEN  # the least value that has been a success
    stays: bool = False  # a success has been seen to have no effect
    # These come from trials at the start, which play the same episode towards two goals.
    tried: bool = False
    free_extras: bool = False  # rewards beyond the value, such as a cost of control, are the same for any goal
    free_endings: bool = False  # and so are endings away from the goal, such as a crash
    moves_on: bool = False  # a new goal comes with the step after an arrival
    window: int = 0  # of earlier decisions, that the task's wrappers remember
    batched: bool = False  # `compute_reward` takes nothing but batches
    refusal: Annotated[str, Meta(max_length=1000)] | None = None  # why no step can be relabelled

    @property
    def knows_arrival(self) -> bool:
        return self.tried or self.stays or self.near < _UNSEEN

    def refused(self, reason: str) -> "GoalRule":
        return replace(self, refusal=self.refusal or reason[:1000])

    def with_no_effect_at(self, value: float) -> "GoalRule":
        return replace(self, far=value)._checked() if value > self.far else self

    def with_effect_at(self, value: float, effect: Effect) -> "GoalRule":
        if self.near < _UNSEEN and not effect.is_like(self.effect):
            return self.refused(
                "its reward or its ending depends on the goal in a way that compute_reward does not show"
            )
        return replace(self, near=min(self.near, value), effect=effect)._checked()

    def after(self, step: GoalOutcome) -> "GoalRule":
        """With what a real step shows."""
        rule = replace(self, flagged=step.value) if step.flag and step.value < self.flagged else self
        if not (step.ended or step.redrawn or (step.extra and not rule.free_extras)):
            if rule.free_extras and rule.effect.bonus and step.flag is not False:
                return rule  # a bonus may hide among the extras
            return (replace(rule, stays=True) if step.flag else rule).with_no_effect_at(step.value)
        if not step.flag or (rule.stays and step.value <= rule.far):
            return rule  # not the goal's doing
        effect = Effect(step.ended, rule.effect.bonus if rule.free_extras else step.extra, step.redrawn)
        if rule.tried and rule.near < _UNSEEN and not effect.is_like(rule.effect):
            return rule  # something else came with it, such as a crash
        return rule.with_effect_at(step.value, effect)

    def merged(self, other: "GoalRule") -> "GoalRule":
        """With what another collector has seen."""
        rule = replace(self, flagged=min(self.flagged, other.flagged), stays=self.stays or other.stays)
        rule = (rule.refused(other.refusal) if other.refusal else rule).with_no_effect_at(other.far)
        return rule.with_effect_at(other.near, other.effect) if other.near < _UNSEEN else rule

    def could_start_at(self, value: float, best: float) -> bool:
        """Whether an episode goes on towards a goal of this value. `best` is the value of having arrived exactly."""
        if self.effect.ends or self.effect.redraws:
            return value <= self.far
        return not (self.moves_on and value >= min(best, self.flagged))

    def predict(self, step: GoalOutcome, value: float) -> GoalOutcome | None:
        """The same step, towards a goal for which it has this value. None if that is not known."""
        if any(self.far < one < self.near for one in (step.value, value)):
            return None
        old, new = (self.effect if one >= self.near else Effect() for one in (step.value, value))
        extra, ended = difference(step.extra, old.bonus), step.ended and not old.ends
        explained = (self.free_endings and not step.flag) if ended else (self.free_extras or not extra)
        if not explained or step.redrawn != old.redraws:
            return None
        flag = value >= min(self.flagged, self.near)
        return GoalOutcome(value, extra + new.bonus, ended or new.ends, new.redraws, flag)

    def _checked(self) -> "GoalRule":
        if self.far < self.near:
            return self
        return self.refused("what happens at the goal depends on more than the value that compute_reward gives")


def difference(one: float, other: float) -> float:
    """Zero where only rounding sets them apart."""
    return 0.0 if math.isclose(one, other, rel_tol=1e-5, abs_tol=1e-6) else one - other
