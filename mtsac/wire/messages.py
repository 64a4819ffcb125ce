"""What workers ask and the trainer answers. docs/reference/formats.md describes the exchange."""

import zlib
from typing import Annotated, Protocol

from msgspec import Meta, Struct

from mtsac.errors import BadMessage
from mtsac.records.experience import Fault, Gradients, Role, Transitions
from mtsac.records.experience import TaskProgress as TaskProgress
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


class EvalJobRef(Struct, frozen=True):
    """That a recording answers a job."""

    start: Name  # of the trainer that gave the job out
    job: Count
    digest: Name


def weights_id(snapshot: Snapshot) -> str:
    """Name a snapshot. Two versions may have one digest, and a restored run may use a version number again."""
    return f"{snapshot.digest[:48]}{snapshot.version:016x}"


class Piece(Struct, frozen=True):
    """Some bytes of an episode's file or of a version's weights."""

    name: Id  # the episode's id, or the `weights_id`
    size: Count  # of the whole
    offset: Count
    data: bytes
    is_compressed: bool = False

    def compressed(self) -> "Piece":
        data = zlib.compress(self.data, level=1)
        return Piece(self.name, self.size, self.offset, data, True) if len(data) < len(self.data) else self

    def plain_data(self) -> bytes:
        try:
            return zlib.decompressobj().decompress(self.data, LARGEST_PIECE) if self.is_compressed else self.data
        except zlib.error as error:
            raise BadMessage(f"a piece of it is malformed ({error})") from None


class ClientRequest(Message, frozen=True):
    """All that a user's own loop ever sends, once it has joined."""

    tasks: tuple[Count, ...]  # that it can run
    jobs: tuple[Count, ...] = ()  # that it holds
    wants_job: bool = False
    busy: bool = False  # it has episodes that are running, or not delivered
    training_steps: Count = 0  # in those episodes
    piece: Piece | None = None  # of its oldest episode
    holds: tuple[Id, ...] = ()  # the id of each set of weights that it has
    download: tuple[Id, Count] | None = None  # the id of the weights that it is fetching, and the bytes so far
    piece_bytes: Annotated[int, Meta(ge=0, le=LARGEST_PIECE)] = LARGEST_PIECE  # of weights that it wants in the answer


Ask = ClientRequest | Hello | Poll | Alive | Transitions | Gradients | Score | Failed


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
    run_ids: tuple[Id, ...] = ()  # whose waiting episodes the trainer takes, its own first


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


class Receipt(Struct, frozen=True):
    """What has become of the episode that a visit brought a piece of."""

    received: Count = 0  # bytes, of an episode that is not whole yet
    is_stored: bool = False  # the trainer has it on disk
    refusal: str | None = None
    is_damaged: bool = False  # which is the reason for the refusal


class ClientReply(Message, frozen=True):
    """The answer to a visit."""

    trains: bool  # the run wants training episodes
    steps_left: Count = 0  # of the budget, less those that other loops have under way
    is_behind: bool = False  # the learner owes so many updates that training episodes should wait
    receipt: Receipt | None = None
    open_jobs: tuple[Count, ...] = ()  # those of the visit's jobs that still lack an answer
    job: Evaluate | None = None  # of one episode
    weights_id: Id | None = None  # for that job, or else for training
    snapshot: Snapshot | None = None  # without its tensors, if the loop has to fetch them
    weights: Piece | None = None  # of those tensors, as a safetensors file


class Wait(Message, frozen=True):
    pass


class Stop(Message, frozen=True):
    pass


class Rejoin(Message, frozen=True):
    pass


class Refused(Message, frozen=True):
    reason: str


Work = ClientReply | Identify | Welcome | Act | Evaluate | Wait | Stop | Rejoin | Refused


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
