"""What workers ask and the trainer answers. docs/formats.md describes the exchange."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from mtsac.core.scores import Outcome, Plan
from mtsac.core.settings import Config, Count
from mtsac.core.snapshot import Snapshot

PROTOCOL = 1

Role = Literal["collect", "gradients", "evaluate"]  # each is the name of an entry point in `collectors`
Name = Annotated[str, Meta(max_length=200)]


class Message(Struct, frozen=True, tag=True):
    pass


class Fault(Struct, frozen=True):
    """An exception in a task."""

    task: Count
    traceback: Annotated[str, Meta(max_length=20_000)]


class Span(Struct, frozen=True, array_like=True):
    """Simulator steps taken in one episode of one task."""

    task: Count
    steps: Annotated[int, Meta(ge=0, le=10**7)]


class Trajectory(Struct, frozen=True):
    """n decisions in one episode: n + 1 feature rows, n actions as the policy gave them, n rewards."""

    task: Count
    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


class Trajectories(Struct, frozen=True):
    """Several of them end to end, so that a chunk costs the trainer a few array operations and not a few each."""

    tasks: tuple[Count, ...]
    lengths: tuple[Annotated[int, Meta(ge=1, le=10**7)], ...]
    terminated: tuple[bool, ...]
    features: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray

    @classmethod
    def join(cls, parts: Sequence[Trajectory]) -> "Trajectories":
        return cls(
            tuple(part.task for part in parts),
            tuple(len(part.rewards) for part in parts),
            tuple(part.terminated for part in parts),
            np.concatenate([part.features for part in parts]),
            np.concatenate([part.actions for part in parts]),
            np.concatenate([part.rewards for part in parts]),
        )


class Hello(Message, frozen=True):
    role: Role
    simulators: dict[Name, Name]


class Poll(Message, frozen=True):
    pass


class Alive(Message, frozen=True):
    """Sent from inside long work, when it makes progress. It gets no answer."""


class Experience(Message, frozen=True, kw_only=True):
    """What acting on one version gave."""

    version: Count
    ticket: Count
    spans: tuple[Span, ...]
    outcomes: tuple[Outcome, ...] = ()  # of the episodes that ended
    faults: tuple[Fault, ...] = ()

    @property
    def steps(self) -> int:
        return sum(span.steps for span in self.spans)


class Transitions(Experience, frozen=True, kw_only=True):
    trajectories: Trajectories | None  # None if faults left nothing to learn from


class Gradients(Experience, frozen=True, kw_only=True):
    gradient: np.ndarray | None  # of all parameters, in name order; None if a fault left nothing to learn from


class Score(Message, frozen=True):
    job: Count
    version: Count
    digest: Name
    outcomes: tuple[Outcome, ...]


class Failed(Message, frozen=True):
    job: Count
    fault: Fault


Ask = Hello | Poll | Alive | Transitions | Gradients | Score | Failed


class Request(Struct, frozen=True):
    start: Name  # which start of the trainer the worker joined
    worker: Name
    sequence: Count
    holds: Count | None  # the version that the worker has already
    body: Ask


class Welcome(Message, frozen=True):
    start: Name
    config: Config


class Guide(Struct, frozen=True, array_like=True):
    """From step `start` of an episode up to `stop`, the policy acts as it would in another task."""

    task: Count
    start: Count
    stop: Count


class Act(Message, frozen=True):
    ticket: Count
    tasks: tuple[Count, ...]
    seed: Count
    guides: tuple[Guide | None, ...] = ()  # beside `tasks`
    random: bool = False  # warm-up: ignore the policy
    ahead: bool = False  # the worker may ask for its next work before it starts on this


class Evaluate(Message, frozen=True):
    job: Count
    plan: Plan
    task: Count
    first: Count
    count: Count


class Wait(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    pass


class Rejoin(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    reason: str


Work = Welcome | Act | Evaluate | Wait | Stop | Rejoin | Refused


class Answer(Struct, frozen=True):
    sequence: Count
    work: Work
    snapshot: Snapshot | None = None
