"""Opens the trainer's socket, and tells workers how to reach it."""

import socket
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from mtsac.core import consent
from mtsac.core.settings import Workers
from mtsac.errors import InputError
from mtsac.store.files import OWNER_ONLY, write_file
from mtsac.store.run_folder import RunFolder
from mtsac.wire.connection import EVERY_INTERFACE, FILE_NAME, Connection, new_secret, public_key, read_connection
from mtsac.wire.server import Server


@contextmanager
def listening(settings: Workers, folder: RunFolder) -> Iterator[Server]:
    """Keys and port carry over a restart, so that copies of the connection file stay good."""
    key_file, earlier = folder.resume / "trainer.key", _earlier_connection(folder)
    secret = key_file.read_bytes().decode(errors="replace") if key_file.exists() else ""
    if not (earlier and _is_secret_of(secret, earlier.trainer_key)):
        secret, earlier = new_secret(), None
        write_file(key_file, secret.encode(), OWNER_ONLY)
    consent.remember(public_key(secret))  # so that this user's own workers trust it
    worker_secret = earlier.worker_secret if earlier else new_secret()
    with closing(Server(secret, worker_secret)) as server:
        try:
            port = server.bind(settings.bind, settings.port or (earlier.port if earlier else 0))
        except InputError:
            port = server.bind(settings.bind, settings.port)
        host = settings.advertise or (socket.gethostname() if settings.bind in EVERY_INTERFACE else settings.bind)
        _write(
            folder,
            Connection(address=f"tcp://{host}:{port}", trainer_key=public_key(secret), worker_secret=worker_secret),
        )
        yield server


def mark_finished(folder: RunFolder) -> None:
    if connection := _earlier_connection(folder):
        _write(folder, msgspec.structs.replace(connection, finished=True))


def _earlier_connection(folder: RunFolder) -> Connection | None:
    try:
        return read_connection(folder.path)
    except InputError:  # new keys lose nothing but the old workers
        return None


def _is_secret_of(secret: str, public: str) -> bool:
    try:
        return public_key(secret) == public
    except Exception:  # not a key at all
        return False


def _write(folder: RunFolder, connection: Connection) -> None:
    write_file(folder.path / FILE_NAME, msgspec.json.format(msgspec.json.encode(connection)) + b"\n", OWNER_ONLY)
