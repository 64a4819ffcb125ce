"""A worker's socket: one request at a time, sent again until it is answered."""

import logging
import os
import secrets
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

import zmq
from zmq.utils.monitor import recv_monitor_message

from mtsac.core import code, consent, parts
from mtsac.core.experience import Role
from mtsac.core.origin import Origin
from mtsac.core.settings import Config
from mtsac.core.snapshot import Snapshot
from mtsac.errors import BadMessage, InputError, RunError
from mtsac.wire import codec
from mtsac.wire.connection import Connection, public_key, read_connection
from mtsac.wire.messages import Alive, Answer, Ask, Hello, Identify, Refused, Rejoin, Request, Stop, Welcome, Work

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 900.0
CODE_VARIABLE = "MTSAC_RUN_CODE"  # by which a launcher on another host says where it has put the run's modules
_FIRST_RESEND_SECONDS, _LAST_RESEND_SECONDS = 3.0, 12.0
_ALIVE_SECONDS = 0.5
# One failed handshake may be a trainer that was killed in the middle of it.
_HANDSHAKES_TO_TRY = 3
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


class Client:
    """`config` is the run's, once joined; `snapshot` is the one that the latest work is meant for."""

    def __init__(
        self, path: Path, role: Role, name: str | None = None, patience: float = PATIENCE_SECONDS, trusted: bool = False
    ) -> None:
        """`trusted`: what the trainer names may be imported, even if someone else has started it."""
        self._trusted, self._pins, self._pinned = trusted, ExitStack(), False
        self.name = name or f"{role}-{socket.gethostname()[:64]}-{os.getpid()}-{secrets.token_hex(3)}"
        self.config: Config | None = None
        self.snapshot: Snapshot | None = None
        self._path, self._role, self.patience = path.absolute(), role, patience
        self.start = ""
        self._sequence = 0
        self._frames: list[bytes] = []
        self._last_sent = 0.0
        self._failed_handshakes = 0
        self.connection: Connection | None = None
        self._line: _Line | None = None
        read_connection(path)  # a bad file is refused now, before torch loads

    def join(self) -> bool:
        """Wait for the trainer and get the run's config. False if the run is over."""
        self.snapshot = None
        answer = self.ask(Hello(self._role))
        if isinstance(answer, Identify):
            self._require_trust(answer.origin.code)
            self._pin(answer.origin)
            answer = self.ask(Hello(self._role, answer.origin.here()))
        return isinstance(answer, Welcome)

    def ask(self, body: Ask) -> Work:
        self.send(body)
        return self.receive()

    def send(self, body: Ask) -> None:
        self._sequence += 1
        self._frames = self._encode(body)
        self._transmit(self._frames)

    def receive(self) -> Work:
        """The answer to the last `send`. After `Rejoin`, the caller has to `join` again."""
        began, timeout, warned = time.monotonic(), _FIRST_RESEND_SECONDS, False
        while (answer := self._await_answer(timeout)) is None:
            waited = time.monotonic() - began
            self._reconnect()
            if self.connection and self.connection.finished:
                return Stop()
            where = f"the trainer at {self.connection.address}" if self.connection else f"{self._path} to appear"
            if waited > self.patience:
                raise RunError(
                    f"gave up after {waited:.0f} s of waiting for {where}. Check that the run is live and reachable."
                )
            if waited > 1 and not warned:
                log.info(f"waiting for {where}")
                warned = True
            self._transmit(self._frames)
            timeout = min(max(waited / 4, _FIRST_RESEND_SECONDS), _LAST_RESEND_SECONDS)
        match answer.work:
            case Refused(reason=reason):
                raise InputError(f"the trainer refused this worker: {reason}")
            case Welcome():
                self._require_trust(() if self._role == "loop" else parts.own_modules(answer.work.config))
                self.start, self.config = answer.work.start, answer.work.config
            case Rejoin():
                self.start = ""
        if answer.snapshot and answer.snapshot.spec_json != (self.snapshot and self.snapshot.spec_json):
            self._require_trust(answer.snapshot.spec.imports)
        self.snapshot = answer.snapshot or self.snapshot
        return answer.work

    def pulse(self) -> None:
        """Call this whenever work makes progress. It tells a slow worker from a hung one."""
        if time.monotonic() - self._last_sent > _ALIVE_SECONDS:
            self._transmit(self._encode(Alive()))

    def close(self) -> None:
        self._hang_up()
        self._pins.close()

    def _require_trust(self, modules: Iterable[str]) -> None:
        own = self.connection is not None and consent.is_remembered(self.connection.trainer_key)
        parts.require_trust(f"the run of {self._path}", modules, self._trusted or own)

    def _pin(self, origin: Origin) -> None:
        """The run's copy of its modules, where that is at hand. Once, since what is imported stays as it is."""
        if origin.code and not self._pinned:
            folder = (self._path if self._path.is_dir() else self._path.parent) / code.FOLDER
            folder = Path(os.environ.get(CODE_VARIABLE, folder))
            is_runs = CODE_VARIABLE in os.environ or folder.with_name("run.json").exists()
            self._pins.enter_context(code.pinned((is_runs and code.read_copy(folder)) or code.take_copy(origin.code)))
            self._pinned = True

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
            self._line = None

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
        """Start afresh: a socket may stay dead after a fault, and a restarted trainer may have moved."""
        self._hang_up()
        found, joined = read_connection(self._path), self.connection if self.config else None
        if found and (joined is None or found.trainer_key == joined.trainer_key):  # not another run, in its old place
            self.connection = found
        if self.connection:
            self._line = _Line(self.connection)

    def _await_answer(self, seconds: float) -> Answer | None:
        if self._line is None:
            time.sleep(0.2)
            return None
        deadline = time.monotonic() + seconds
        while ready := dict(self._line.poller.poll(max(0, int((deadline - time.monotonic()) * 1000)))):
            if self._line.socket not in ready:
                if time.monotonic() > deadline:
                    break
                self._note_handshake(recv_monitor_message(self._line.monitor)["event"])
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

    def _note_handshake(self, event: int) -> None:
        # A wrong trainer key closes the line without a word, and so does a port forward with nothing behind it.
        refused = event != zmq.EVENT_HANDSHAKE_SUCCEEDED and self.connection and _speaks_zmq(self.connection)
        self._failed_handshakes = self._failed_handshakes + 1 if refused else 0
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH or self._failed_handshakes >= _HANDSHAKES_TO_TRY:
            raise InputError(
                f"the keys in {self._path} are not those of the run at that address. "
                "Check that it is the live run's own connection.json."
            )


def _speaks_zmq(connection: Connection) -> bool:
    """A ZeroMQ socket opens with this byte, unasked."""
    try:
        with socket.create_connection((connection.host, connection.port), timeout=1) as line:
            return line.recv(1) == b"\xff"
    except OSError:
        return False


def _context() -> zmq.SyncContext:
    return zmq.Context.instance()


class _Line:
    def __init__(self, connection: Connection) -> None:
        self.socket: zmq.SyncSocket = _context().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.sndhwm = self.socket.rcvhwm = 8
        self.monitor = self.socket.get_monitor_socket(_HANDSHAKE_EVENTS, f"inproc://monitor-{secrets.token_hex(8)}")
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
