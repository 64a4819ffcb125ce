"""From a checkpoint file to a policy that acts."""

import logging
import os
from pathlib import Path

from mtsac.core.snapshot import Snapshot
from mtsac.errors import InputError
from mtsac.policy.policy import Policy
from mtsac.store.checkpoint import read_checkpoint, require_trust

log = logging.getLogger(__name__)


def load_policy(path: str | os.PathLike[str], *, trust_imports: bool = False) -> Policy:
    """Load a checkpoint, or a run folder's best. A user's own network is imported only with `trust_imports`."""
    checkpoint = read_checkpoint(Path(path))
    policy = policy_of(checkpoint.snapshot, Path(path), trust_imports)
    for difference in checkpoint.origin.differences(checkpoint.origin.here()):
        if "is not found" not in difference:  # acting needs no module but the network's, which has just loaded
            log.warning(f"{path} may not earn its score here: {difference}")
    return policy


def policy_of(snapshot: Snapshot, path: Path, trust_imports: bool) -> Policy:
    require_trust(path, snapshot.spec.imports, trust_imports)
    try:
        return Policy(snapshot)
    except ValueError as error:
        raise InputError(
            f"{path}: the weights do not fit the network that it names. Has that changed? {error}"
        ) from None
