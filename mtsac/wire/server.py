"""The trainer's socket. It is encrypted, and open only to holders of the run's worker key."""

import hmac

import zmq
from zmq.auth.thread import ThreadAuthenticator

from mtsac.errors import InputError
from mtsac.wire import codec
from mtsac.wire.connection import public_key
from mtsac.wire.messages import Answer, Refused, Request

_DOMAIN = "mtsac"
_QUEUE_LENGTH = 8  # the messages queued for each worker and direction, so that a paused worker costs little memory


class Server:
    """A `Transport` over one ZeroMQ ROUTER socket. `strangers` counts the attempts to connect with a wrong key."""

    def __init__(self, secret: str, worker_secret: str) -> None:
        self.strangers = 0
        self._worker_key = public_key(worker_secret).encode()
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(_DOMAIN, self)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.curve_secretkey = secret.encode()
        self._socket.curve_server = True
        self._socket.zap_domain = _DOMAIN.encode()
        self._socket.zap_enforce_domain = 1  # without this, anyone gets in if the authenticator stops
        self._socket.sndhwm = self._socket.rcvhwm = _QUEUE_LENGTH
        self._socket.maxmsgsize = codec.MAX_MESSAGE_BYTES
        self._socket.backlog = 1024
        self._socket.tcp_keepalive = 1
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)

    def bind(self, interface: str, port: int) -> int:
        """Listen on this interface, and return the port. Port 0 picks a free port."""
        try:
            self._socket.bind(f"tcp://{interface}:{port or '*'}")
        except zmq.ZMQError as error:
            raise InputError(
                f"cannot listen on {interface}:{port}: {error.strerror}. Check 'workers.bind' and 'workers.port'."
            ) from None
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether a connecting peer has the worker key. ZeroMQ calls this on the authenticator's thread."""
        known = hmac.compare_digest(key, self._worker_key)
        self.strangers += not known
        return known

    def wait(self, seconds: float) -> bool:
        return bool(self._poller.poll(int(seconds * 1000)))

    def receive(self) -> tuple[bytes, Request]:
        route, *frames = self._socket.recv_multipart()
        try:
            return route, codec.decode(frames, Request)
        except codec.OtherProtocol as error:
            self.send(route, Answer(0, Refused(reason=str(error))))
            raise

    def send(self, route: bytes, answer: Answer) -> None:
        """Queue an answer without blocking. If the queue is full, the answer is dropped and the worker asks again."""
        self._socket.send_multipart([route, *codec.encode(answer)], copy=False)

    def close(self) -> None:
        self._socket.close(linger=200)
        self._authenticator.stop()
        self._context.term()
