"""A snapshot is one published version of the policy: a read-only copy of its weights, and their digest."""

import hashlib
import json
from collections.abc import Mapping

import msgspec
import numpy as np
from msgspec import Struct

from mtsac.records.migration import migrated_spec
from mtsac.records.spec import PolicySpec
from mtsac.settings.privacy import withhold

Tensors = dict[str, np.ndarray]


class Snapshot(Struct, frozen=True):
    """A policy's weights and spec. `env_steps` and `seconds` say how far the run was when it was published."""

    version: int
    digest: str  # the hash of `spec_json` and `tensors`
    spec_json: str  # stored as text, so that the digest stays valid when `PolicySpec` gains a field
    tensors: Tensors
    env_steps: int = 0
    seconds: float = 0.0

    @property
    def spec(self) -> PolicySpec:
        """The spaces and settings that the policy needs in order to act."""
        return msgspec.convert(migrated_spec(json.loads(self.spec_json)), PolicySpec)

    @property
    def size(self) -> int:
        """The size of the weights in bytes."""
        return sum(array.nbytes for array in self.tensors.values())


def take_snapshot(
    version: int, spec: PolicySpec, live: Mapping[str, np.ndarray], env_steps: int = 0, seconds: float = 0.0
) -> Snapshot:
    """Copy the learner's `live` weights into read-only arrays, which later updates cannot change."""
    tensors = {name: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape) for name, array in live.items()}
    spec_json = _encode_without_secrets(spec)
    return Snapshot(version, digest_of(spec_json, tensors), spec_json, tensors, env_steps, seconds)


def _encode_without_secrets(spec: PolicySpec) -> str:
    return msgspec.json.encode(msgspec.structs.replace(spec, network=withhold(spec.network))).decode()


def digest_of(spec_json: str, tensors: Mapping[str, np.ndarray]) -> str:
    """Hash a policy's spec and weights. The method is part of the checkpoint format, in docs/reference/formats.md."""
    digest = hashlib.sha256(spec_json.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def all_finite(arrays: Mapping[str, np.ndarray]) -> bool:
    """Return whether no array holds a NaN or an infinity."""
    return all(np.isfinite(array).all() for array in arrays.values())


def copy_into(target: Tensors, source: Tensors) -> None:
    """Copy every array of `source` into `target`. If any name, shape or type differs, raise before copying anything."""
    if mismatches := _layout_of(target) ^ _layout_of(source):
        raise ValueError(f"tensor '{min(mismatches)[0]}' is missing on one side, or has another shape or type")
    for name, array in target.items():
        array[...] = source[name]


def _layout_of(tensors: Tensors) -> set[tuple[str, tuple[int, ...], str]]:
    return {(name, array.shape, array.dtype.str) for name, array in tensors.items()}
