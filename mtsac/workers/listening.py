"""Opens the trainer's socket, and writes the connection file that tells workers how to reach it."""

import socket
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import msgspec

from mtsac.errors import InputError
from mtsac.extensions import consent
from mtsac.records import identity
from mtsac.settings.schema import WorkerSettings
from mtsac.store.files import OWNER_ONLY, write_file
from mtsac.store.run_folder import RunFolder
from mtsac.wire.connection import EVERY_INTERFACE, FILE_NAME, Connection, new_secret, public_key, read_connection
from mtsac.wire.server import Server

_SECRET_FILE = "trainer.key"
_USUAL_PORTS = range(61_000, 65_536)  # above the ports that Linux assigns automatically


@contextmanager
def listening(settings: WorkerSettings, folder: RunFolder) -> Iterator[Server]:
    """Listen for workers. A restart keeps the keys and the port, so that copies of the connection file still work."""
    secret = _earlier_secret(folder)
    earlier = _earlier_connection(folder)
    keeps_keys = earlier and secret and public_key(secret) == earlier.trainer_key
    if not (keeps_keys and secret):
        secret = new_secret()
        write_file(folder.resume / _SECRET_FILE, secret.encode(), OWNER_ONLY)
    consent.remember(public_key(secret))  # so that this user's own workers trust this trainer
    worker_secret = earlier.worker_secret if earlier and keeps_keys else new_secret()
    # A new run in an old run's folder takes the same port, so that the old run's clients are refused and stop.
    usual_port = _USUAL_PORTS[zlib.crc32(bytes(folder.path.resolve())) % len(_USUAL_PORTS)]
    with closing(Server(secret, worker_secret)) as server:
        try:
            port = server.bind(settings.bind, settings.port or (earlier.port if earlier else usual_port))
        except InputError:  # the port is taken
            port = server.bind(settings.bind, settings.port)
        host = settings.advertise or (socket.gethostname() if settings.bind in EVERY_INTERFACE else settings.bind)
        connection = Connection(
            address=f"tcp://{host}:{port}",
            trainer_key=public_key(secret),
            worker_secret=worker_secret,
            run_ids=identity.ids_served_by(folder.path),
        )
        _write_connection(folder, connection)
        yield server


def earlier_trainer_key(folder: RunFolder) -> str | None:
    """Return the public key of the run's last start, from whichever file still has it."""
    if connection := _earlier_connection(folder):
        return connection.trainer_key
    return public_key(secret) if (secret := _earlier_secret(folder)) else None


def forget_keys(folder: RunFolder) -> None:
    """Delete the keys and the address that a copied folder has from its original."""
    for file in (folder.path / FILE_NAME, folder.resume / _SECRET_FILE):
        file.unlink(missing_ok=True)


def mark_finished(folder: RunFolder) -> None:
    """Note in the connection file that the run is over, for workers that have missed its end."""
    if connection := _earlier_connection(folder):
        _write_connection(folder, msgspec.structs.replace(connection, finished=True))


def _earlier_connection(folder: RunFolder) -> Connection | None:
    try:
        return read_connection(folder.path)
    except InputError:  # the trainer then makes new keys, which only locks out its earlier workers
        return None


def _earlier_secret(folder: RunFolder) -> str | None:
    with suppress(Exception):  # the file is missing, or holds no valid key
        public_key(secret := (folder.resume / _SECRET_FILE).read_text())
        return secret
    return None


def _write_connection(folder: RunFolder, connection: Connection) -> None:
    write_file(folder.path / FILE_NAME, msgspec.json.format(msgspec.json.encode(connection)) + b"\n", OWNER_ONLY)
