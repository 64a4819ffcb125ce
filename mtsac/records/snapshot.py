"""One published version of the policy: read-only bytes and their digest."""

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
    version: int
    digest: str
    spec_json: str  # kept as text, so that the digest outlives changes to `PolicySpec`
    tensors: Tensors
    env_steps: int = 0
    seconds: float = 0.0

    @property
    def spec(self) -> PolicySpec:
        return msgspec.convert(migrated_spec(json.loads(self.spec_json)), PolicySpec)

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(array.nbytes for array in self.tensors.values())


def take_snapshot(
    version: int, spec: PolicySpec, live: Mapping[str, np.ndarray], env_steps: int = 0, seconds: float = 0.0
) -> Snapshot:
    """Copy `live` into immutable bytes, out of the reach of later updates."""
    tensors = {name: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape) for name, array in live.items()}
    spec_json = _shareable(spec)
    return Snapshot(version, digest_of(spec_json, tensors), spec_json, tensors, env_steps, seconds)


def _shareable(spec: PolicySpec) -> str:
    return msgspec.json.encode(msgspec.structs.replace(spec, network=withhold(spec.network))).decode()


def digest_of(spec_json: str, tensors: Mapping[str, np.ndarray]) -> str:
    """The method is part of the checkpoint format: see docs/reference/formats.md."""
    digest = hashlib.sha256(spec_json.encode())
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def all_finite(arrays: Mapping[str, np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


def copy_into(own: Tensors, tensors: Tensors) -> None:
    """All of them or, if one does not fit, none."""
    ours, theirs = ({(name, array.shape, array.dtype.str) for name, array in one.items()} for one in (own, tensors))
    if ours != theirs:
        raise ValueError(f"tensor '{min(ours ^ theirs)[0]}' is missing on one side, or has another shape or type")
    for name, array in own.items():
        array[...] = tensors[name]
