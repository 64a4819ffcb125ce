"""Generalises a recorded round to tasks of any size, so that one compiled library serves them all.

In a recording, each integer that depends on the width of the observations or of the actions is linear in those widths.
So one more recording for each width, with that width larger by 1, gives every integer's formula.

A library is compiled from a template, and cached under that template's hash. A task that gets the library has the same
template, and its template at its own sizes is exactly its own recording.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mtsac.engine.recording import Outline, Recording


class Template(NamedTuple):
    """A recording in which each integer is a formula: a constant, and then a factor for each free size."""

    outline: Outline
    formulas: list[tuple[int, ...]]

    @classmethod
    def of(cls, recording: Recording, sizes: Sequence[int], larger: Sequence[Recording]) -> "Template":
        """Find the formulas. `larger` has a recording for each of the sizes, in which only that size is larger by 1."""
        integers = np.array(recording.integers, object)  # a slice's end may be the largest 64-bit integer
        factors = [other.integers - integers for other in larger]
        constants = integers - sum(factor * size for factor, size in zip(factors, sizes, strict=True))
        return cls(recording.outline, list(zip(constants, *factors, strict=True)))

    def at(self, sizes: Sequence[Any]) -> Recording:
        """Return the recording for these sizes, which may be torch's symbolic integers."""

        @functools.cache  # symbolic arithmetic is slow
        def value_of(constant: int, *factors: int) -> Any:
            return sum((factor * size for factor, size in zip(factors, sizes, strict=True) if factor), constant)

        return Recording(self.outline, [value_of(*formula) for formula in self.formulas])
