"""Chooses the size of the pieces of episodes and weights, so that each piece crosses the link in about a second."""

import math

from mtsac.wire.messages import LARGEST_PIECE

_SMALLEST_BYTES = 256
_FIRST_BYTES = 2**14
_TARGET_SECONDS = 1.0
_FAST_BYTES_PER_SECOND = 10e6  # on a faster link, compressing takes longer than sending


class PieceSize:
    """The current size of a piece, and whether to compress it. A cut link loses only the piece that is on its way."""

    def __init__(self) -> None:
        self.bytes = _FIRST_BYTES
        self.compresses = True
        self._largest_growth = 2.0
        self._shortest_round_trip = math.inf

    def note_answer(self, seconds: float, was_full: bool, wire_bytes: int) -> None:
        """Adapt to an exchange that took `seconds`. Only a full piece shows how much the link can carry."""
        self._shortest_round_trip = min(self._shortest_round_trip, seconds)
        if was_full:
            factor = min(max(_TARGET_SECONDS, 2 * self._shortest_round_trip) / seconds, self._largest_growth)
            self.bytes = int(min(max(self.bytes * factor, _SMALLEST_BYTES), LARGEST_PIECE))
            self.compresses = wire_bytes / seconds < _FAST_BYTES_PER_SECOND

    def note_loss(self) -> None:
        """Shrink the pieces, and from now on grow them slowly: a link that has been cut may be cut again."""
        self.bytes = max(self.bytes // 4, _SMALLEST_BYTES)
        self._largest_growth = 1.15
