"""A running mean of the published weights. It lacks the noise of the last few updates, and so scores more steadily."""

import math

import numpy as np

from mtsac.core.snapshot import Tensors


class Average:
    """Over about `span` updates. It is not saved: a resumed run begins it anew."""

    def __init__(self, span: int) -> None:
        self.tensors: Tensors = {}
        self._span, self._updates = span, 0

    def add(self, tensors: Tensors, updates: int) -> None:
        kept, self._updates = math.exp((self._updates - updates) / self._span), updates
        self.tensors = {
            name: np.asarray(new + kept * (self.tensors.get(name, new) - new)) if new.dtype.kind == "f" else new
            for name, new in tensors.items()
        }
