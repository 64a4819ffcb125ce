"""What workers ask and the trainer answers. docs/formats.md describes the exchange."""

from typing import Annotated, Protocol

from msgspec import Meta, Struct

from mtsac.core.experience import Fault, Gradients, Recording, Role, Transitions
from mtsac.core.goal_rule import GoalRule
from mtsac.core.origin import Origin
from mtsac.core.scores import Outcome, Plan
from mtsac.core.settings import Config, Count
from mtsac.core.snapshot import Snapshot

PROTOCOL = 3

Name = Annotated[str, Meta(max_length=200)]


class Message(Struct, frozen=True, tag=True):
    pass


class Hello(Message, frozen=True):
    role: Role
    origin: Origin | None = None  # the answer to `Identify`


class Poll(Message, frozen=True):
    pass


class Alive(Message, frozen=True):
    """Sent from inside long work, when it makes progress. It gets no answer."""


class Score(Message, frozen=True):
    job: Count
    version: Count
    digest: Name
    outcomes: tuple[Outcome, ...]
    faults: tuple[Fault, ...] = ()


class Failed(Message, frozen=True):
    """The task could not be made, so the job is still to do."""

    job: Count
    fault: Fault


class Claim(Struct, frozen=True):
    """That a recording answers a job."""

    start: Name  # of the trainer that gave the job out
    job: Count
    digest: Name


class Visit(Message, frozen=True):
    """All that a user's own loop ever sends, once it has joined."""

    tasks: tuple[Count, ...]  # that it can run
    jobs: tuple[Count, ...] = ()  # that it holds
    wants_job: bool = False
    busy: bool = False  # it has further episodes that are running, or not delivered
    recording: Recording | None = None
    claim: Claim | None = None


Ask = Visit | Hello | Poll | Alive | Transitions | Gradients | Score | Failed


class Request(Struct, frozen=True):
    start: Name  # which start of the trainer the worker joined
    worker: Name
    sequence: Count
    holds: Count | None  # the version that the worker has already
    body: Ask


class Identify(Message, frozen=True):
    """Say hello again, with your versions of these packages and your hashes of these modules."""

    origin: Origin


class Welcome(Message, frozen=True):
    start: Name
    config: Config


class TaskProgress(Struct, frozen=True, array_like=True):
    """How a task is doing in training, which decides how it is explored."""

    success: float
    episode_steps: float
    stuck: bool


class Act(Message, frozen=True):
    ticket: Count
    tasks: tuple[Count, ...]
    seed: Count
    progress: tuple[TaskProgress, ...]  # of all the run's tasks
    most_steps: Count  # what is left of the budget
    random: bool = False  # warm-up: ignore the policy
    ahead: bool = False  # the worker may ask for its next work before it starts on this
    goal_rules: tuple[tuple[Count, GoalRule], ...] = ()  # of those among `tasks` that learn in hindsight


class Evaluate(Message, frozen=True):
    job: Count
    plan: Plan
    task: Count
    first: Count
    count: Count


class Turn(Message, frozen=True):
    """The answer to a visit, whose recording is now on the trainer's disk, unless it is refused."""

    trains: bool  # the run wants training episodes
    job: Evaluate | None = None  # of one episode, on the weights that come with it
    has_weights: bool = False
    refusal: str | None = None


class Wait(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    pass


class Rejoin(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    reason: str


Work = Turn | Identify | Welcome | Act | Evaluate | Wait | Stop | Rejoin | Refused


class Answer(Struct, frozen=True):
    sequence: Count
    work: Work
    snapshot: Snapshot | None = None


class Transport(Protocol):
    """The trainer's end of the exchange."""

    def wait(self, seconds: float) -> bool:
        """Whether a request can be received, now or within `seconds`."""

    def receive(self) -> tuple[bytes, Request]:
        """Return the sender's route and its request, or raise `BadMessage`."""

    def send(self, route: bytes, answer: Answer) -> None: ...
