"""Fits the pieces of episodes and weights to the link, so that each crosses it in about a second."""

import math

from mtsac.wire.messages import LARGEST_PIECE

_SMALLEST, _FIRST = 256, 2**14  # bytes
_SECONDS = 1.0
_FAST_LINK = 10e6  # bytes a second. On a faster link, compressing takes longer than sending.


class PieceSize:
    """A cut link loses the piece that was on its way, and no more."""

    def __init__(self) -> None:
        self.bytes = _FIRST
        self.compresses = True
        self._growth = 2.0
        self._round_trip = math.inf

    def note_answer(self, seconds: float, was_full: bool, wire_bytes: int) -> None:
        """Learn from an exchange. Only one with a full piece shows what the link can carry."""
        self._round_trip = min(self._round_trip, seconds)
        if was_full:
            factor = min(max(_SECONDS, 2 * self._round_trip) / seconds, self._growth)
            self.bytes = int(min(max(self.bytes * factor, _SMALLEST), LARGEST_PIECE))
            self.compresses = wire_bytes / seconds < _FAST_LINK

    def note_loss(self) -> None:
        """Shrink the pieces, and from now on grow them slowly: a link that has been cut may be cut again."""
        self.bytes, self._growth = max(self.bytes // 4, _SMALLEST), 1.15
