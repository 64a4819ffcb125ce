"""A checkpoint is one safetensors file that holds a policy's weights, its score, and the evidence for that score."""

import hashlib
import json
from pathlib import Path
from typing import Any

import msgspec
import safetensors.numpy
from msgspec import Struct
from msgspec.structs import replace
from safetensors import SafetensorError

from mtsac.errors import InputError
from mtsac.records.migration import FORMAT, check_format, migrate_checkpoint
from mtsac.records.origin import Origin
from mtsac.records.scores import Evaluation, Plan
from mtsac.records.snapshot import Snapshot, digest_of
from mtsac.settings import keys, privacy, private_config
from mtsac.settings.schema import Config
from mtsac.store.files import write_file
from mtsac.store.logs import EVALUATIONS, read_rows

BEST, FINAL = "best.safetensors", "final.safetensors"
TOP = "top"  # the folder for `eval.keep_top`

_KEY = "mtsac"  # the only metadata key: safetensors orders several keys differently from one save to the next
_MAX_HEADER_BYTES = 16 * 2**20


class Check(Struct, frozen=True):
    """A further score of a checkpoint's weights under another plan: "tiebreak", "official" or "unseen"."""

    plan: Plan
    evaluation: Evaluation


class Checkpoint(Struct, frozen=True):
    """What a checkpoint file holds. `evaluation` is the selection score, which the weights earned under `plan`."""

    snapshot: Snapshot
    evaluation: Evaluation | None  # None: the version has not been scored
    plan: Plan
    config: Config
    packages: dict[str, str]
    checks: dict[str, Check] = msgspec.field(default_factory=dict)
    origin: Origin = msgspec.field(default_factory=Origin)

    @property
    def scores(self) -> dict[str, Evaluation]:
        """The checkpoint's scores by name: any of "selected", "tiebreak", "official" and "unseen"."""
        selected = {"selected": self.evaluation} if self.evaluation else {}
        return selected | {name: check.evaluation for name, check in self.checks.items()}


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint atomically, without the config's secrets. A score of other weights raises a ValueError."""
    _check_evidence(checkpoint)
    shareable = replace(checkpoint, config=privacy.shareable(checkpoint.config))
    record = msgspec.to_builtins(shareable, enc_hook=lambda array: None)
    del record["snapshot"]["tensors"]  # the weights are the body of the file
    header = {"format": FORMAT, "checksum": _checksum(record), "checkpoint": record}
    write_file(path, safetensors.numpy.save(checkpoint.snapshot.tensors, {_KEY: json.dumps(header)}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read and verify a checkpoint file, or a run folder's best. No module that the file names is imported."""
    path = checkpoint_file(path)
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            if header_bytes > _MAX_HEADER_BYTES:
                raise ValueError("it is not a safetensors file")
            metadata = json.loads(file.read(header_bytes)).get("__metadata__") or {}
            if _KEY not in metadata:
                raise ValueError("it holds no mtsac record")
            header = json.loads(metadata[_KEY])
            check_format(path, header["format"])
            file.seek(0)
            tensors = safetensors.numpy.load(file.read())
        record = header["checkpoint"]
        if _checksum(record) != header["checksum"]:
            raise ValueError("its record does not match its checksum")
        migrate_checkpoint(record, header["format"], run_folder_of(path))
        record["snapshot"]["tensors"] = tensors
        checkpoint = msgspec.convert(record, Checkpoint)
        _check_evidence(checkpoint)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, SafetensorError) as error:
        raise InputError(f"{path} is damaged, or not an mtsac checkpoint: {error}.") from None
    return checkpoint


def checkpoint_file(path: Path) -> Path:
    """Return the file that a path stands for. That is a run's best version, or its last if it scores nothing."""
    if not path.is_dir():
        return path
    never_scored = not (path / BEST).exists() and not read_rows(path / EVALUATIONS)
    return path / (FINAL if never_scored and (path / FINAL).exists() else BEST)


def run_folder_of(path: Path) -> Path:
    """Return the run folder of a checkpoint, assuming that the file has not been moved out of it."""
    folder = path if path.is_dir() else path.parent
    return folder.parent if folder.name == TOP else folder


def with_private_settings(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """Return the checkpoint with the secrets and paths that its file withholds, if its run folder still has them."""
    if not any(privacy.marked(keys.flatten(checkpoint.config))):
        return checkpoint
    return replace(checkpoint, config=private_config.restore_config(checkpoint.config, run_folder_of(path)))


def _check_evidence(checkpoint: Checkpoint) -> None:
    """Raise a ValueError unless the weights match their digest, and every score is of exactly these weights."""
    snapshot = checkpoint.snapshot
    digest = digest_of(snapshot.spec_json, snapshot.tensors)
    if digest != snapshot.digest:
        raise ValueError(f"digest mismatch: the weights hash to {digest}, and the record says {snapshot.digest}")
    if snapshot.spec.task_names != checkpoint.config.task_names:
        raise ValueError("its policy and its config name different tasks")
    for evaluation in (checkpoint.evaluation, *(check.evaluation for check in checkpoint.checks.values())):
        if evaluation and (evaluation.version, evaluation.digest) != (snapshot.version, digest):
            raise ValueError(f"its score is of version {evaluation.version}, not of these weights")


def _checksum(record: Any) -> str:
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
