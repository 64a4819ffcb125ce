"""Links each observation to the one before it, so that `policy.history` needs no copies of observations.

`behind[i]` is the index of the observation at the decision before observation i. Where nothing is known of an earlier
decision, as at an episode's start, an observation is its own `behind`.
"""

from typing import NamedTuple

import numpy as np

from mtsac.records.experience import Trajectories
from mtsac.records.spec import PolicySpec
from mtsac.spaces.features import Floats, unpacked


class Observations(NamedTuple):
    """Linked observations, of which rows of replay use some."""

    numbers: np.ndarray
    pixels: np.ndarray
    actions: np.ndarray  # the decision that was executed at each observation, or zeros at a trajectory's last
    behind: np.ndarray

    @classmethod
    def of(cls, chunk: Trajectories) -> "Observations":
        """Link a chunk's observations. They keep their indices, and the lead-ins' observations come after them."""
        own, lengths, lead_lengths = len(chunk.numbers), np.array(chunk.lengths), np.array(chunk.lead_lengths)
        starts = np.cumsum(lengths + 1) - lengths - 1
        lead_ends = own + np.cumsum(lead_lengths)
        lead_starts = (lead_ends - lead_lengths)[lead_lengths > 0]
        behind = np.arange(lead_ends[-1]) - 1
        behind[starts] = np.where(lead_lengths > 0, lead_ends - 1, starts)
        behind[lead_starts] = lead_starts
        actions = np.insert(chunk.actions, np.cumsum(lengths), 0, axis=0)
        columns = (chunk.numbers, chunk.lead_numbers), (chunk.pixels, chunk.lead_pixels), (actions, chunk.lead_actions)
        numbers, pixels, actions = (np.concatenate(pair) if len(lead_starts) else pair[0] for pair in columns)
        return cls(numbers, pixels, actions, behind)

    def inputs(self, spec: PolicySpec, which: np.ndarray | slice, with_images: bool = True) -> Floats:
        """Return the networks' inputs at these observations."""
        window = windows(self.behind, np.arange(len(self.behind))[which], spec.acting.history)
        decisions = self.actions[window[:, 1:]] * (window[:, 1:] != window[:, :-1])[..., None]
        if spec.layout.has_images and not with_images:
            return np.asarray(spec.inputs.join_numbers(self.numbers[window], decisions))
        features = unpacked(self.numbers[window.ravel()], self.pixels[window.ravel()])
        return np.asarray(spec.inputs.join(features.reshape(*window.shape, -1), decisions))


def inputs_of(chunk: Trajectories, spec: PolicySpec, with_images: bool = True) -> Floats:
    """Return the networks' inputs at each of a chunk's observations."""
    if not spec.inputs.is_just_features:
        return Observations.of(chunk).inputs(spec, slice(len(chunk.numbers)), with_images)
    return chunk.numbers if spec.layout.has_images and not with_images else unpacked(chunk.numbers, chunk.pixels)


def windows(behind: np.ndarray, indices: np.ndarray, history: int) -> np.ndarray:
    """Return the observations that each of these needs, as [indices, history]. The latest comes first."""
    columns = [indices]
    for _ in range(history - 1):
        columns.append(behind[columns[-1]])
    return np.stack(columns, 1)


def links_within(behind: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `behind` for a selection of observations, as positions in the sorted `indices`. Other links are cut."""
    position = np.searchsorted(indices, behind[indices]).clip(max=len(indices) - 1)
    return np.where(indices[position] == behind[indices], position, np.arange(len(indices)))
