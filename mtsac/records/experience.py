"""Experience: what collectors and clients produce, and what learners take."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field, structs

from mtsac.records.episode import Episode
from mtsac.records.goal_rule import GoalRule
from mtsac.records.scores import Outcome
from mtsac.settings.schema import Count
from mtsac.spaces.features import packed

Role = Literal["collect", "gradients", "evaluate", "loop"]  # "loop" is a client: a user's own loop

# `read_episodes` puts these keys into an episode's `info`, so a loop may not.
READERS_INFO_KEYS = frozenset(("says_who_acted", "has_rewards", "has_last_observation", "fps"))
LARGEST_INFO = 2**16  # bytes of JSON
_DEEPEST_INFO = 8


class Fault(Struct, frozen=True):
    """An exception that a task has raised."""

    task: Count
    traceback: Annotated[str, Meta(max_length=20_000)]


class TaskProgress(Struct, frozen=True, array_like=True):
    """How a task's recent training episodes have gone. Collectors explore by this."""

    success: float
    episode_steps: float
    stuck: bool


class StepCount(Struct, frozen=True, array_like=True):
    """How many simulator steps one slice has taken, and the mean of each logged `info` key over those steps."""

    task: Count
    steps: Annotated[int, Meta(ge=0, le=10**7)]
    info: dict[str, float] = field(default_factory=dict)


class Steps(NamedTuple):
    """Simulator steps on their way to replay, from any source. An entry is one step, or all those of a held action.

    The entries of one slot are in the order in which they happened.
    """

    slots: np.ndarray
    episodes: np.ndarray  # a key that all entries of the episode share
    tasks: np.ndarray
    counts: np.ndarray  # of the simulator steps in the entry. An entry without any is passed over.
    decisions: np.ndarray  # the action that was executed, scaled as a decision
    rewards: np.ndarray  # summed over the entry's steps
    expert: np.ndarray  # a person or a script chose the action
    terminated: np.ndarray
    solved: np.ndarray  # the episode ends here, and was a success
    ends_decision: np.ndarray  # this is the last entry of a held action
    is_stored: np.ndarray  # it ends a decision, and that decision becomes a row of replay
    # These two have a row only for each entry that `is_stored`.
    features: np.ndarray  # on which the decision was made
    next_features: np.ndarray


class Trajectory(Struct, frozen=True):
    """n consecutive decisions of one episode: n + 1 rows of features, n decisions and n rewards."""

    task: Count
    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    episode: Count = 0  # a key that all trajectories of the episode share
    solved: bool = False  # the episode ends here, and was a success
    demonstrated: np.ndarray | None = None  # for each decision: whether an expert made it
    earlier_return: float = 0.0  # the episode's discounted sum of rewards before this trajectory
    lead_in: "LeadIn | None" = None


class LeadIn(NamedTuple):
    """The decisions of an episode just before one of its trajectories, as far back as `policy.history` looks."""

    features: np.ndarray  # a row for each decision, the oldest first
    actions: np.ndarray


class Trajectories(Struct, frozen=True):
    """Trajectories joined end to end, so that a whole chunk costs the trainer only a few array operations."""

    tasks: tuple[Count, ...]
    lengths: tuple[Annotated[int, Meta(ge=1, le=10**7)], ...]
    terminated: tuple[bool, ...]
    numbers: np.ndarray  # the features that are no pixels
    pixels: np.ndarray  # the other features, as bytes
    actions: np.ndarray
    rewards: np.ndarray
    demonstrated: np.ndarray
    episodes: tuple[Count, ...]
    solved: tuple[bool, ...]
    earlier_returns: tuple[float, ...]
    # The trajectories' lead-ins, also end to end. They make no rows of replay.
    lead_lengths: tuple[Count, ...]
    lead_numbers: np.ndarray
    lead_pixels: np.ndarray
    lead_actions: np.ndarray

    @classmethod
    def join(cls, pieces: Sequence[Trajectory], byte_size: int = 0) -> "Trajectories":
        """Join single trajectories. The last `byte_size` features of each row are pixels."""
        lead_ins = [piece.lead_in or LeadIn(piece.features[:0], piece.actions[:0]) for piece in pieces]
        return cls(
            tuple(piece.task for piece in pieces),
            tuple(len(piece.rewards) for piece in pieces),
            tuple(piece.terminated for piece in pieces),
            *packed(np.concatenate([piece.features for piece in pieces]), byte_size),
            np.concatenate([piece.actions for piece in pieces]),
            np.concatenate([piece.rewards for piece in pieces]),
            np.concatenate(
                [
                    np.zeros(len(piece.rewards), bool) if piece.demonstrated is None else piece.demonstrated
                    for piece in pieces
                ]
            ),
            tuple(piece.episode for piece in pieces),
            tuple(piece.solved for piece in pieces),
            tuple(piece.earlier_return for piece in pieces),
            **join_lead_ins(lead_ins, byte_size),
        )

    @classmethod
    def chain(cls, pieces: Sequence["Trajectories"]) -> "Trajectories | None":
        """Join several of these, or return None if there are none."""
        if len(pieces) < 2:
            return pieces[0] if pieces else None
        columns = zip(*map(structs.astuple, pieces), strict=True)
        return cls(*(sum(column, ()) if isinstance(column[0], tuple) else np.concatenate(column) for column in columns))  # type: ignore[arg-type]


def join_lead_ins(lead_ins: Sequence[LeadIn], byte_size: int) -> dict[str, Any]:
    """Return the fields of `Trajectories` that hold these lead-ins."""
    features, actions = map(np.concatenate, zip(*lead_ins, strict=True))
    numbers, pixels = packed(features, byte_size)
    lengths = tuple(len(lead_in.actions) for lead_in in lead_ins)
    return {"lead_lengths": lengths, "lead_numbers": numbers, "lead_pixels": pixels, "lead_actions": actions}


class Experience(Struct, frozen=True, tag=True, kw_only=True):
    """What a worker reports after acting on one version of the policy."""

    version: Count
    ticket: Count
    step_counts: tuple[StepCount, ...]
    outcomes: tuple[Outcome, ...] = ()  # of the episodes that ended
    faults: tuple[Fault, ...] = ()

    @property
    def steps(self) -> int:
        return sum(span.steps for span in self.step_counts)


class Transitions(Experience, frozen=True, kw_only=True):
    """A collector's chunk, for an off-policy learner."""

    trajectories: Trajectories | None  # None if faults left nothing to learn from
    relabelled: Trajectories | None = None  # the same steps, with the goals that hindsight gave them
    goal_rules: tuple[tuple[Count, GoalRule], ...] = ()  # by task, where this chunk has added to what was known


class Gradients(Experience, frozen=True, kw_only=True):
    """What an A3C worker pushes."""

    gradient: np.ndarray | None  # of all parameters, in name order; None if a fault left nothing to learn from
    feature_moments: np.ndarray | None = None  # of its steps, with `policy.normalize`


class Recording(Struct, frozen=True, kw_only=True):
    """An episode of a user's own loop, with what the trainer needs to store and count it. A discarded one is empty."""

    id: Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]
    task: str
    purpose: Literal["training", "score", "demonstration"]
    version: Count | None  # that acted in it
    observations: dict[str, np.ndarray]  # by key, and one more than the actions
    actions: np.ndarray  # flat
    rewards: np.ndarray
    corrected: np.ndarray
    terminated: bool
    success: bool | None
    cut: bool = False  # by a limit of the run's, and not by the task
    info: dict[str, Any] = {}  # plain values that the loop has stored with the episode
    base_actions: np.ndarray | None = None  # flat: what the base chose at each step, if the loop has asked one

    @property
    def episode(self) -> Episode:
        """The episode itself. No step of a demonstration that has failed counts as an expert's."""
        has_failed = self.purpose == "demonstration" and self.success is False
        return Episode(
            task=self.task,
            observations=self.observations.get("", self.observations),
            actions=self.actions,
            rewards=self.rewards,
            terminated=self.terminated,
            success=self.success,
            expert=np.zeros_like(self.corrected) if has_failed else self.corrected,
            info=self.info,
            base_actions=self.base_actions,
        )

    def outcome(self, task: int) -> Outcome:
        """Return the outcome of the policy's own work. An episode that was corrected or discarded is a failure."""
        steps, start = len(self.actions), 0
        spoilt = bool(self.corrected.any()) or not steps
        success = None if self.success is None else self.success and not spoilt
        for rows in self.observations.values():
            start = zlib.crc32(rows[:1].tobytes(), start)
        is_void = spoilt and self.purpose == "score"
        return Outcome(
            task, steps, sum(self.rewards.tolist(), 0.0), success, is_void, self.cut, start if steps else None
        )


def checked_info(info: Any) -> dict[str, Any]:
    """Return a copy of an episode's `info` as plain values, or raise a ValueError that says what is wrong with it."""
    if not isinstance(info, Mapping):
        raise ValueError(f"`info` must be a dict, not {type(info).__name__}")
    if reserved := READERS_INFO_KEYS & info.keys():
        raise ValueError(f"the key '{min(reserved)}' of `info` is one that mtsac fills in itself. Use another name")
    plain: dict[str, Any] = _as_plain_values(info, "info", _DEEPEST_INFO)
    if (size := len(json.dumps(plain))) > LARGEST_INFO:
        raise ValueError(f"`info` takes {size:,} bytes as JSON, and the limit is {LARGEST_INFO:,}")
    return plain


def _as_plain_values(value: Any, where: str, depth: int) -> Any:
    """Turn numpy's values and tuples into what JSON holds. `where` names the value, and `depth` limits the nesting."""
    if isinstance(value, np.ndarray | np.generic):
        if value.size > LARGEST_INFO:
            raise ValueError(f"`{where}` has {value.size:,} values, and the limit of `info` is {LARGEST_INFO:,} bytes")
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple) and not depth:
        raise ValueError(f"`{where}` is nested more than {_DEEPEST_INFO} deep")
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError(f"every key of `{where}` must be a string")
        return {key: _as_plain_values(entry, f"{where}[{key!r}]", depth - 1) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_as_plain_values(entry, f"{where}[{index}]", depth - 1) for index, entry in enumerate(value)]
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise ValueError(f"`{where}` must be a finite number, a string, a bool, None, a list or a dict, not {value!r:.60}")
