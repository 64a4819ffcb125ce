"""A relay on loopback that stands for a bad network between a client and its trainer."""

import json
import math
import random
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path


class BadLink:
    """Its attributes may be changed at any time. `file` is the connection file that leads through it."""

    def __init__(self, connection_file: Path, file: Path, rng: random.Random | None = None) -> None:
        """With `rng`, it delays what it carries at random, and loses one block in a hundred with the connection."""
        self.is_down = False  # it then swallows all that it is given
        self.bytes_a_second = math.inf  # in each direction
        self.bytes_a_connection = math.inf  # in either direction, after which the connection is cut
        self.carried_up = self.cuts = 0  # bytes towards the trainer, and connections that it has cut
        self.file, self._rng = file, rng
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
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source: socket.socket, sink: socket.socket, is_up: bool) -> None:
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
                    self.carried_up += len(data) * is_up
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
