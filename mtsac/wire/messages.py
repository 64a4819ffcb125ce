"""The messages between the trainer and its workers. docs/reference/formats.md describes the exchange.

A worker sends a `Request`, whose body is a greeting or the result of its last work. The trainer sends back an `Answer`,
whose body is the next work. The names of these classes and of their fields are part of the wire format.
"""

import zlib
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from mtsac.errors import BadMessage
from mtsac.records.experience import Fault, Gradients, Role, TaskProgress, Transitions
from mtsac.records.goal_rule import GoalRule
from mtsac.records.origin import Origin
from mtsac.records.scores import Outcome, Plan
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config, Count

PROTOCOL = 4
LARGEST_PIECE = 4 * 2**20  # bytes

Name = Annotated[str, Meta(max_length=200)]
Id = Annotated[str, Meta(pattern=r"^[0-9a-f]{1,64}\Z")]  # safe as the name of a file


class Message(Struct, frozen=True, tag=True):
    """The body of a request or of an answer. Its class name is sent with it."""


class Hello(Message, frozen=True):
    """A worker asks to join the run."""

    role: Role
    origin: Origin | None = None  # the answer to `Identify`


class Poll(Message, frozen=True):
    """A worker has no result to report, and asks for work."""


class Alive(Message, frozen=True):
    """A worker reports progress in the middle of long work. This message gets no answer."""


class Score(Message, frozen=True):
    """An evaluator's answer to a job. `version` and `digest` name the weights that it played with."""

    job: Count
    version: Count
    digest: Name
    outcomes: tuple[Outcome, ...]
    faults: tuple[Fault, ...] = ()


class Failed(Message, frozen=True):
    """An evaluator could not make the task, so the job is still open."""

    job: Count
    fault: Fault


class EvalJobRef(Struct, frozen=True):
    """Names the evaluation job that a client's episode answers."""

    start: Name  # the start of the trainer that gave out the job
    job: Count
    digest: Name  # of the weights that played the episode


def weights_id(snapshot: Snapshot) -> str:
    """Return a unique id for a snapshot.

    Neither the digest nor the version is enough. Two versions may have the same digest, and a run that was restored
    from a backup may use a version number again.
    """
    return f"{snapshot.digest[:48]}{snapshot.version:016x}"


class Piece(Struct, frozen=True):
    """A stretch of the bytes of an episode's file, or of a version's weights."""

    name: Id  # the episode's id, or the `weights_id`
    size: Count  # the length of the whole file, in bytes
    offset: Count
    data: bytes
    is_compressed: bool = False

    def compressed(self) -> "Piece":
        """Return the piece with its data compressed, or unchanged if that would not make it smaller."""
        data = zlib.compress(self.data, level=1)
        return Piece(self.name, self.size, self.offset, data, True) if len(data) < len(self.data) else self

    def plain_data(self) -> bytes:
        try:
            return zlib.decompressobj().decompress(self.data, LARGEST_PIECE) if self.is_compressed else self.data
        except zlib.error as error:
            raise BadMessage(f"a piece of it is malformed ({error})") from None


class ClientRequest(Message, frozen=True):
    """The only message that a client sends once it has joined. A client is a user's own loop."""

    tasks: tuple[Count, ...]  # the tasks that the client can run
    jobs: tuple[Count, ...] = ()  # the evaluation jobs that it holds
    wants_job: bool = False
    busy: bool = False  # it has episodes that are running or not yet delivered
    training_steps: Count = 0  # the training steps in those episodes
    piece: Piece | None = None  # the next piece of its oldest undelivered episode
    holds: tuple[Id, ...] = ()  # the `weights_id` of each snapshot that it has
    download: tuple[Id, Count] | None = None  # the id of the weights that it is fetching, and the bytes so far
    # The most bytes of weights that it wants in the reply.
    piece_bytes: Annotated[int, Meta(ge=0, le=LARGEST_PIECE)] = LARGEST_PIECE


Ask = ClientRequest | Hello | Poll | Alive | Transitions | Gradients | Score | Failed


class Request(Struct, frozen=True):
    """The envelope of every message from a worker."""

    start: Name  # the start of the trainer that the worker joined. Each restart has a new id.
    worker: Name
    sequence: Count
    holds: Count | None  # the version whose weights the worker already has
    body: Ask


class Identify(Message, frozen=True):
    """The trainer asks for another `Hello`, with the worker's own package versions and module hashes."""

    origin: Origin


class Welcome(Message, frozen=True):
    """The trainer admits a worker, and gives it the run's config."""

    start: Name
    config: Config
    run_ids: tuple[Id, ...] = ()  # the runs whose waiting episodes the trainer takes, its own run first


class Act(Message, frozen=True):
    """A collector's work: collect one chunk, which has a slice of an episode for each entry of `tasks`."""

    ticket: Count  # identifies this work, and comes back with the chunk
    tasks: tuple[Count, ...]
    seed: Count
    progress: tuple[TaskProgress, ...]  # for each of the run's tasks
    most_steps: Count  # the chunk must not have more steps than this
    random: bool = False  # during the warm-up, actions are random
    ahead: bool = False  # the collector may ask for its next work before it starts on this work
    goal_rules: tuple[tuple[Count, GoalRule], ...] = ()  # for the tasks that learn in hindsight


class Evaluate(Message, frozen=True):
    """An evaluation job: play `count` of the plan's episodes of one task, starting with episode `first`."""

    job: Count
    plan: Plan
    task: Count
    first: Count
    count: Count


class Receipt(Struct, frozen=True):
    """Tells a client what has become of the episode that it has sent a piece of."""

    received: Count = 0  # the bytes that have arrived, if the episode is not whole yet
    is_stored: bool = False  # the whole episode is on the trainer's disk
    refusal: str | None = None
    is_damaged: bool = False  # the episode was refused because its bytes are damaged


class ClientReply(Message, frozen=True):
    """The answer to a `ClientRequest`."""

    trains: bool  # the run wants training episodes
    steps_left: Count = 0  # the steps left in the budget, less those that other clients have under way
    is_behind: bool = False  # the learner owes so many updates that training episodes should wait
    receipt: Receipt | None = None
    open_jobs: tuple[Count, ...] = ()  # the jobs in the request that still lack an answer
    job: Evaluate | None = None  # a new job, of one episode
    weights_id: Id | None = None  # the weights for that job or, without a job, for training
    snapshot: Snapshot | None = None  # those weights' snapshot without its tensors, if the client lacks them
    weights: Piece | None = None  # a piece of the safetensors file of those tensors


class Wait(Message, frozen=True):
    """There is no work yet. The worker should ask again."""


class Stop(Message, frozen=True):
    """The run needs this worker no more."""


class Rejoin(Message, frozen=True):
    """The trainer has restarted, or has forgotten this worker. The worker should say hello again."""


class Refused(Message, frozen=True):
    """The worker cannot take part in the run."""

    reason: str


Work = ClientReply | Identify | Welcome | Act | Evaluate | Wait | Stop | Rejoin | Refused


class Answer(Struct, frozen=True):
    """The envelope of every message from the trainer. It has a snapshot only if the worker lacks those weights."""

    sequence: Count
    work: Work
    snapshot: Snapshot | None = None


class Transport(Protocol):
    """The trainer's end of the exchange."""

    def wait(self, seconds: float) -> bool:
        """Return whether a request can be received, now or within `seconds`."""

    def receive(self) -> tuple[bytes, Request]:
        """Return the sender's route and its request, or raise `BadMessage`."""

    def send(self, route: bytes, answer: Answer) -> None:
        """Send an answer to the worker at `route`, without blocking."""
