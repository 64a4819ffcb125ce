"""A worker's end of the connection. It sends one request at a time, and repeats it until the trainer answers."""

import logging
import math
import os
import secrets
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from mtsac.errors import BadMessage, InputError, RunError
from mtsac.extensions import code, consent, plugins
from mtsac.records import identity
from mtsac.records.experience import Role
from mtsac.records.origin import Origin
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.wire import codec
from mtsac.wire.connection import Connection, public_key, read_connection
from mtsac.wire.messages import Alive, Answer, Ask, Hello, Identify, Refused, Rejoin, Request, Stop, Welcome, Work

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 900.0  # how long a worker waits for its trainer by default
CODE_VARIABLE = "MTSAC_RUN_CODE"  # a launcher on another host sets this variable to the folder of the run's modules
_SHORTEST_TIMEOUT = 3.0  # seconds until an unanswered request is sent again
_LONGEST_TIMEOUT_IF_UNREACHABLE = 12.0  # the timeout doubles up to this while there is no connection
_ALIVE_SECONDS = 0.5  # the shortest time between two heartbeats
# After this many failed handshakes, the keys are taken to be wrong. A handshake also fails when the link is cut in the
# middle of it. So a worker that has joined before, and knows that its keys were right, tries for longer.
_HANDSHAKES_BEFORE_JOINING = 8
_HANDSHAKES_AFTER_JOINING = 80
_NEW_KEYS_SECONDS = 0.5  # the time that a trainer may take between opening its socket and writing its connection file
_SOCKET_EVENTS = (
    zmq.EVENT_DISCONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Client:
    """Connects a worker to its trainer, and reconnects after a cut link or a restart of the trainer.

    Once the worker has joined, `config` is the run's config. `snapshot` holds the weights for the latest work.
    """

    def __init__(
        self, path: Path, role: Role, name: str | None = None, patience: float = PATIENCE_SECONDS, trusted: bool = False
    ) -> None:
        """Prepare to join the run at `path`, which is a run folder or a connection file.

        With `trusted`, the modules that the trainer names may be imported even if another user has started the trainer.
        """
        self._trusted = trusted
        self._pinned_code = ExitStack()
        self._has_pinned_code = False
        self.name = name or f"{role}-{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(3)}"
        self.config: Config | None = None
        self.snapshot: Snapshot | None = None
        self._path = path.absolute()
        self._role = role
        self.patience = patience
        self.start = ""  # the id of the trainer's start that this worker has joined
        self.run_ids: tuple[str, ...] = ()
        self.was_connected = False  # whether the connection was up when the latest request went unanswered
        self._timeout = _SHORTEST_TIMEOUT
        self._unreachable_since: float | None = time.monotonic()
        self._sequence = 0
        self._frames: list[bytes] = []  # the latest request, kept so that it can be sent again
        self._last_sent = 0.0
        self._failed_handshakes = 0
        self.connection: Connection | None = None
        self._line: _Line | None = None
        read_connection(path)  # a bad file is refused now, before torch loads

    def join(self) -> bool:
        """Wait for the trainer, and get the run's config. Return False if the run is over."""
        self.snapshot = None
        answer = self.ask(Hello(self._role))
        if isinstance(answer, Identify):
            self.require_trust(answer.origin.code)
            self._pin_code(answer.origin)
            answer = self.ask(Hello(self._role, answer.origin.here()))
        return isinstance(answer, Welcome)

    def ask(self, body: Ask) -> Work:
        """Send a request, and wait for its answer."""
        self.send(body)
        return self.receive()

    def send(self, body: Ask) -> None:
        """Send a request without waiting. `receive` returns its answer."""
        self._sequence += 1
        self._frames = self._encode(body)
        self._transmit(self._frames)

    def receive(self) -> Work:
        """Wait for the answer to the last `send`. After `Rejoin`, the caller has to `join` again."""
        began = time.monotonic()
        warned = False
        while (work := self._receive_once()) is None:
            waited = time.monotonic() - began
            where = f"the trainer at {self.connection.address}" if self.connection else f"{self._path} to appear"
            if waited > self.patience:
                raise RunError(
                    f"gave up after {waited:.0f} s of waiting for {where}. Check that the run is live and reachable."
                )
            if waited > 1 and not warned:
                log.info(f"waiting for {where}")
                warned = True
            self._transmit(self._frames)
        return work

    def ask_once(self, body: Ask) -> Work | None:
        """Send a request one time. Return None if the link is cut, or too slow for it."""
        self.send(body)
        return self._receive_once()

    def seconds_unreachable(self) -> float:
        """Return for how long there has been no connection to the trainer. Any thread may call this."""
        since = self._unreachable_since
        return 0.0 if since is None else time.monotonic() - since

    def heartbeat(self) -> None:
        """Tell the trainer that work is making progress, so that a slow worker is not taken for a hung worker."""
        if time.monotonic() - self._last_sent > _ALIVE_SECONDS:
            self._transmit(self._encode(Alive()))

    def close(self) -> None:
        self._disconnect()
        self._pinned_code.close()

    def require_trust(self, modules: Iterable[str]) -> None:
        """Refuse to import these modules, unless this user has started the trainer or has chosen to trust it."""
        is_own_trainer = self.connection is not None and consent.is_remembered(self.connection.trainer_key)
        plugins.require_trust(f"the run of {self._path}", modules, self._trusted or is_own_trainer)

    @property
    def folder(self) -> Path:
        """The run folder, or wherever a copy of its connection file lies."""
        return self._path if self._path.is_dir() else self._path.parent

    def _receive_once(self) -> Work | None:
        """Wait for the answer until the timeout. If none comes, reconnect and return None."""
        began = time.monotonic()
        if (answer := self._await_answer(self._timeout)) is None:
            # A trainer that can be reached and has not answered may be behind a slow link, which needs more time.
            if self._line and time.monotonic() - began >= self._timeout:
                longer = 2 * self._timeout
                self._timeout = longer if self._line.is_up else min(longer, _LONGEST_TIMEOUT_IF_UNREACHABLE)
            self._reconnect()
            return Stop() if self.connection and self.connection.finished else None
        self._timeout = max(_SHORTEST_TIMEOUT, 4 * (time.monotonic() - began))
        match answer.work:
            case Refused(reason=reason):
                raise InputError(f"the trainer refused this worker: {reason}")
            case Welcome():
                self.require_trust(() if self._role == "loop" else plugins.own_modules(answer.work.config))
                self.start = answer.work.start
                self.config = answer.work.config
                self.run_ids = answer.work.run_ids
            case Rejoin():
                self.start = ""
        if answer.snapshot and answer.snapshot.spec_json != (self.snapshot and self.snapshot.spec_json):
            self.require_trust(answer.snapshot.spec.imports)
        self.snapshot = answer.snapshot or self.snapshot
        return answer.work

    def _pin_code(self, origin: Origin) -> None:
        """Import the run's own copy of the user's modules from now on, if that copy is on this machine.

        A module that this process has imported already stays as it is, so the trainer is told the hash of that module's
        file.
        """
        if origin.code and not self._has_pinned_code:
            folder = Path(os.environ.get(CODE_VARIABLE, self.folder / code.FOLDER))
            is_runs_folder = CODE_VARIABLE in os.environ or folder.with_name("run.json").exists()
            copy = code.take_copy(origin.code)
            if is_runs_folder and (runs_copy := code.read_copy(folder)):
                copy = runs_copy | {file: text for file, text in copy.items() if code.module_of(file) in sys.modules}
            self._pinned_code.enter_context(code.pinned(copy))
            self._has_pinned_code = True

    def _disconnect(self) -> None:
        if self._line:
            self._line.close()
            self._line = None
        self._unreachable_since = self._unreachable_since or time.monotonic()

    def _encode(self, body: Ask) -> list[bytes]:
        holds = self.snapshot.version if self.snapshot else None
        return codec.encode(Request(self.start, self.name, self._sequence, holds, body))

    def _transmit(self, frames: list[bytes]) -> None:
        self._last_sent = time.monotonic()
        if self.connection is None:
            self._reconnect()
        if self._line:
            with suppress(zmq.Again):
                self._line.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def _reconnect(self) -> None:
        """Open a new socket. The old socket may stay dead after a fault, and a restarted trainer may have moved."""
        self.was_connected = bool(self._line and self._line.is_up)
        self._disconnect()
        found = self._read_connection()
        if found and not self._is_of_another_run(found):
            self.connection = found
        elif found and not self.was_connected:  # while connected, the joined run may have moved and kept its address
            raise RunError(
                f"{self._path} now belongs to another run than the one that this client has joined. "
                "Start the client again to join the new run."
            )
        if self.connection:
            self._line = _Line(self.connection)

    def _read_connection(self) -> Connection | None:
        """Read the connection file. Ignore the file in a copied folder, which still leads to the original run."""
        return None if identity.find_original(self.folder) else read_connection(self._path)

    def _is_of_another_run(self, found: Connection) -> bool:
        if not (self.run_ids and self.connection) or found.trainer_key == self.connection.trainer_key:
            return False
        return self.run_ids[0] not in found.run_ids

    def _await_answer(self, seconds: float) -> Answer | None:
        """Wait for the latest request's answer. Return None after `seconds`, or once the connection is lost."""
        if self._line is None:
            time.sleep(0.2)
            return None
        deadline = time.monotonic() + seconds
        while ready := dict(self._line.poller.poll(max(0, math.ceil((deadline - time.monotonic()) * 1000)))):
            if self._line.monitor in ready and not self._handle_event(self._line, self._line.socket in ready):
                return None
            if self._line.socket not in ready:
                if time.monotonic() > deadline:
                    break
                continue
            try:
                answer = codec.decode(self._line.socket.recv_multipart(), Answer)
            except codec.OtherProtocol as error:
                raise InputError(f"cannot join: {error}. Install the same mtsac release on both.") from None
            except BadMessage as error:
                log.warning(f"dropped an answer: {error}")
                continue
            if answer.sequence == self._sequence:
                return answer
        return None

    def _handle_event(self, line: "_Line", has_answer: bool) -> bool:
        """Handle an event of the connection, such as a handshake. Return whether to go on waiting on it."""
        event = recv_monitor_message(line.monitor)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            line.is_up = True
            self._unreachable_since = None
            self._failed_handshakes = 0
            return True
        if event == zmq.EVENT_DISCONNECTED:
            return has_answer or not line.is_up
        # With a wrong trainer key, the connection closes with no reason given. A link that is cut during the handshake
        # looks the same. So a failure counts only if something at that address speaks ZeroMQ.
        refused = self.connection and _speaks_zmq(self.connection)
        self._failed_handshakes = self._failed_handshakes + 1 if refused else 0
        tries = _HANDSHAKES_AFTER_JOINING if self.run_ids else _HANDSHAKES_BEFORE_JOINING
        if event != zmq.EVENT_HANDSHAKE_FAILED_AUTH and self._failed_handshakes < tries:
            return True
        time.sleep(_NEW_KEYS_SECONDS)
        if self._read_connection() not in (None, self.connection):
            self._failed_handshakes = 0
            return False
        raise InputError(
            f"the keys in {self._path} are not those of the run at that address: the run has been replaced, or has "
            "new keys. Use the live run's own connection.json."
        )


def _speaks_zmq(connection: Connection) -> bool:
    """Return whether a ZeroMQ socket listens at this address. Such a socket sends the byte 0xFF first."""
    try:
        with socket.create_connection((connection.host, connection.port), timeout=1) as line:
            return line.recv(1) == b"\xff"
    except OSError:
        return False


def _context() -> zmq.SyncContext:
    return zmq.Context.instance()


class _Line:
    """One attempt at a connection: an encrypted socket, and a monitor that reports the socket's events."""

    def __init__(self, connection: Connection) -> None:
        self.is_up = False  # a handshake has succeeded
        self.socket: zmq.SyncSocket = _context().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.sndhwm = self.socket.rcvhwm = 8
        self.monitor = self.socket.get_monitor_socket(_SOCKET_EVENTS, f"inproc://monitor-{secrets.token_hex(8)}")
        self.poller = zmq.Poller()
        self.poller.register(self.socket, zmq.POLLIN)
        self.poller.register(self.monitor, zmq.POLLIN)
        try:
            self.socket.curve_serverkey = connection.trainer_key.encode()
            self.socket.curve_secretkey = connection.worker_secret.encode()
            self.socket.curve_publickey = public_key(connection.worker_secret).encode()
            self.socket.connect(connection.address)
        except (zmq.ZMQError, ValueError) as error:
            raise InputError(f"cannot dial {connection.address}: {error}. Check the address and keys.") from None

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()
