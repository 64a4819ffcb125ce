"""Loads a checkpoint file as a policy that can act."""

import logging
import os
from pathlib import Path

from mtsac.acting.policy import Policy
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, with_private_settings

log = logging.getLogger(__name__)


def load_policy(path: str | os.PathLike[str], *, trust_imports: bool = False) -> Policy:
    """Load the policy of a checkpoint file, or the best policy of a run folder.

    If the policy has a user's own network, loading imports that module, and so needs `trust_imports=True`.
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
    try:
        return Policy(checkpoint.snapshot, checkpoint.config.network)
    except ValueError as error:
        raise InputError(
            f"{path}: the weights do not fit the network that it names. Has that changed? {error}"
        ) from None
