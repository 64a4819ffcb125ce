"""From a checkpoint file to a policy that acts."""

import logging
import os
from pathlib import Path

from mtsac.acting.policy import Policy
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.store.checkpoint import Checkpoint, read_checkpoint, with_private_settings

log = logging.getLogger(__name__)


def load_policy(path: str | os.PathLike[str], *, trust_imports: bool = False) -> Policy:
    """Load a checkpoint, or a run folder's best. A user's own network is imported only with `trust_imports`."""
    checkpoint = with_private_settings(read_checkpoint(Path(path)), Path(path))
    policy = policy_of(checkpoint, Path(path), trust_imports)
    for change in checkpoint.origin.changes():
        if "is not found" not in change:  # acting needs no module but the network's, which has just loaded
            log.warning(f"{path} may not earn its score here: {change}")
    return policy


def policy_of(checkpoint: Checkpoint, path: Path, trust_imports: bool) -> Policy:
    plugins.require_trust(path, checkpoint.snapshot.spec.imports, trust_imports)
    try:
        return Policy(checkpoint.snapshot, checkpoint.config.network)
    except ValueError as error:
        raise InputError(
            f"{path}: the weights do not fit the network that it names. Has that changed? {error}"
        ) from None
