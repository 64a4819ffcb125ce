"""The file `connection.json`, which holds all that a worker needs to join a run."""

from pathlib import Path
from typing import Annotated

import msgspec
import zmq
from msgspec import Meta, Struct

from mtsac.errors import InputError
from mtsac.wire.messages import PROTOCOL, Id

FILE_NAME = "connection.json"
EVERY_INTERFACE = ("0.0.0.0", "*")

Key = Annotated[str, Meta(pattern=r"^[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}$")]  # ZeroMQ's Z85 encoding


class Connection(Struct, frozen=True, kw_only=True):
    """The trainer's address, the trainer's public key, and the secret key that all of its workers share."""

    protocol: int = PROTOCOL
    address: Annotated[str, Meta(pattern=r"^tcp://[^\s/]+:\d{1,5}$")]
    trainer_key: Key
    worker_secret: Key
    finished: bool = False  # tells workers that missed the end of the run
    run_ids: tuple[Id, ...] = ()  # as in `Welcome`

    def __repr__(self) -> str:
        return f"Connection({self.address})"  # keeps the keys out of logs and tracebacks

    @property
    def host(self) -> str:
        return self.address.removeprefix("tcp://").rpartition(":")[0]

    @property
    def port(self) -> int:
        return int(self.address.rpartition(":")[2])


def new_secret() -> str:
    return zmq.curve_keypair()[1].decode()


def public_key(secret: str) -> str:
    return zmq.curve_public(secret.encode()).decode()


def read_connection(path: Path) -> Connection | None:
    """Read the connection file at `path`, or in the run folder `path`. Return None if there is no file yet."""
    file = path / FILE_NAME if path.is_dir() else path
    try:
        with file.open("rb") as stream:
            fields = msgspec.json.decode(stream.read(65536), type=dict)
        # A file with an older protocol is accepted. Its keys and address still hold after the run is upgraded.
        if (protocol := fields.get("protocol", PROTOCOL)) not in range(PROTOCOL + 1):
            raise InputError(
                f"{file}: the run speaks protocol {protocol}, and this mtsac {PROTOCOL}. Install the same release."
            )
        return msgspec.convert(fields, Connection)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise InputError(f"{file}: cannot read it: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not a connection file ({error}). Copy it again from the run folder.") from None
