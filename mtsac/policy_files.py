"""Loads a policy that can act, with its base: from a checkpoint file, or from a snapshot that a worker has got."""

import logging
import os
from pathlib import Path

from mtsac.acting.policy import Policy
from mtsac.controller_files import load_controllers
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.snapshot import Snapshot
from mtsac.settings.schema import Config
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, run_folder_of, with_private_settings

log = logging.getLogger(__name__)


def load_policy(path: str | os.PathLike[str], *, trust_imports: bool = False) -> Policy:
    """Load the policy of a checkpoint file, or the best policy of a run folder.

    If the policy has a user's own network or base, loading imports that module, and so needs `trust_imports=True`.
    """
    path = Path(path)
    checkpoint = with_private_settings(read_checkpoint(path), path)
    policy = build_policy(checkpoint, path, trust_imports)
    for change in checkpoint.origin.changes():
        if "is not found" not in change:  # a missing task module is harmless: acting needs only the network's
            log.warning(f"{path} may not earn its score here: {change}")
    return policy


def build_policy(checkpoint: Checkpoint, path: Path, trust_imports: bool) -> Policy:
    """Build the policy of a checkpoint that has been read. `path` is only for error messages."""
    plugins.require_trust(path, checkpoint.snapshot.spec.imports, trust_imports)
    controllers = load_controllers(checkpoint.snapshot.spec, checkpoint.config, run_folder_of(path))
    try:
        return Policy(checkpoint.snapshot, checkpoint.config.network, controllers)
    except ValueError as error:
        raise InputError(
            f"{path}: the weights do not fit the network that it names. Has that changed? {error}"
        ) from None


def load_version(
    policy: Policy | None, snapshot: Snapshot | None, config: Config, folder: Path, collects: bool = False
) -> Policy:
    """Bring a worker's policy to the snapshot's version, and return it. `folder` is that of its connection file."""
    assert snapshot is not None, "work comes with weights, unless the worker holds them"
    if policy is None or policy.spec_json != snapshot.spec_json:  # as after a version that an earlier release stored
        return Policy(snapshot, config.network, load_controllers(snapshot.spec, config, folder, with_teacher=collects))
    if policy.version != snapshot.version:
        policy.load(snapshot)
    return policy
