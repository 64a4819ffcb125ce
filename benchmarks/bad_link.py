"""A TCP relay on this machine that simulates a bad network between a client and its trainer."""

import json
import math
import random
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path


class BadLink:
    """Relays connections to a trainer, slowly or with cuts. Its attributes may be changed at any time.

    A client goes through the relay if it connects with `file`, which is a changed copy of the connection file.
    """

    def __init__(self, connection_file: Path, file: Path, rng: random.Random | None = None) -> None:
        """Start the relay. With `rng`, it delays each block at random, and cuts the connection at one block in 100."""
        self.is_down = False  # while True, all data is dropped
        self.bytes_a_second = math.inf  # in each direction
        self.bytes_a_connection = math.inf  # a connection is cut after this many bytes in either direction
        self.carried_up = 0  # the bytes that have been passed on to the trainer
        self.cuts = 0  # the connections that have been cut
        self.file = file
        self._rng = rng
        connection = json.loads(connection_file.read_text())
        self._port = int(connection["address"].rpartition(":")[2])
        self._listener = socket.create_server(("127.0.0.1", 0))
        file.write_text(json.dumps(connection | {"address": f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"}))
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                client = self._listener.accept()[0]
                try:
                    trainer = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    client.close()
                    continue
                for ends in ((client, trainer, True), (trainer, client, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, is_towards_trainer: bool) -> None:
        """Pass one direction of a connection on, until it ends or is cut."""
        carried = 0
        with suppress(OSError):
            while data := source.recv(int(min(self.bytes_a_second / 10, self.bytes_a_connection / 10, 2**16))):
                carried += len(data)
                if carried > self.bytes_a_connection or (self._rng and self._rng.random() < 0.01):
                    self.cuts += 1
                    break
                time.sleep(len(data) / self.bytes_a_second + (self._rng.uniform(0.005, 0.04) if self._rng else 0))
                if not self.is_down:
                    sink.sendall(data)
                    self.carried_up += len(data) * is_towards_trainer
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
