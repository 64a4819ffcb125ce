"""From a checkpoint file to a policy that acts."""

import os
from pathlib import Path

from mtsac.core.snapshot import Snapshot
from mtsac.errors import InputError
from mtsac.policy.policy import Policy
from mtsac.store.checkpoint import read_checkpoint, require_trust


def load_policy(path: str | os.PathLike[str], *, trust_imports: bool = False) -> Policy:
    """Load a checkpoint, or a run folder's best. A user's own network is imported only with `trust_imports`."""
    return policy_of(read_checkpoint(Path(path)).snapshot, Path(path), trust_imports)


def policy_of(snapshot: Snapshot, path: Path, trust_imports: bool) -> Policy:
    require_trust(path, snapshot.spec.imports, trust_imports)
    try:
        return Policy(snapshot)
    except ValueError as error:
        raise InputError(
            f"{path}: the weights do not fit the network that it names. Has that changed? {error}"
        ) from None
