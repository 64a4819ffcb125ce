"""The trainer's socket: one ROUTER, encrypted, open only to holders of the run's worker key."""

import hmac

import zmq
from zmq.auth.thread import ThreadAuthenticator

from mtsac.errors import InputError
from mtsac.wire import codec
from mtsac.wire.connection import public_key
from mtsac.wire.messages import Answer, Refused, Request

_DOMAIN = "mtsac"
_QUEUE = 8  # messages for each peer and direction, so a paused worker holds little of the trainer's memory


class Server:
    def __init__(self, secret: str, worker_secret: str) -> None:
        self.strangers = 0
        self._worker_key = public_key(worker_secret).encode()
        self._context = zmq.Context()
        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback(_DOMAIN, self)
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.curve_secretkey = secret.encode()
        self._socket.curve_server = True
        self._socket.zap_domain = _DOMAIN.encode()
        self._socket.zap_enforce_domain = 1  # without it, everyone gets in if the guard stops
        self._socket.sndhwm = self._socket.rcvhwm = _QUEUE
        self._socket.maxmsgsize = codec.MAX_MESSAGE_BYTES
        self._socket.backlog = 1024
        self._socket.tcp_keepalive = 1
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)

    def bind(self, interface: str, port: int) -> int:
        """Return the port; 0 picks a free one."""
        try:
            self._socket.bind(f"tcp://{interface}:{port or '*'}")
        except zmq.ZMQError as error:
            raise InputError(
                f"cannot listen on {interface}:{port}: {error.strerror}. Check 'workers.bind' and 'workers.port'."
            ) from None
        return int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])

    def callback(self, domain: str, key: bytes) -> bool:
        """The ZAP check, called on the guard's thread."""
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
        """Never blocks. An answer that cannot be queued is dropped, and its worker asks again."""
        self._socket.send_multipart([route, *codec.encode(answer)], copy=False)

    def close(self) -> None:
        self._socket.close(linger=200)
        self._guard.stop()
        self._context.term()
