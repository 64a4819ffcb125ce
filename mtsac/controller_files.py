"""Finds, identifies and loads a run's controllers: its base policy, and a teacher that is no checkpoint.

A policy's spec names a controller's file only by its hash. The run keeps a copy of the file in its folder, so that the
original may move or change.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mtsac.acting.controllers import CallableController, Controller, Controllers
from mtsac.acting.policy import Policy
from mtsac.acting.saved_controllers import CheckpointController, onnx_controller
from mtsac.errors import InputError
from mtsac.extensions import plugins
from mtsac.records.controller_id import ControllerId, Role
from mtsac.records.origin import Assistance
from mtsac.records.spec import PolicySpec
from mtsac.settings.schema import GIVEN, Config, is_callable_name
from mtsac.store.checkpoint import checkpoint_file, read_checkpoint, with_private_settings
from mtsac.store.files import write_file

_SETTINGS: dict[Role, str] = {"base": "policy.base", "teacher": "train.teacher"}


def identify(config: Config, role: Role, run_folder: Path | None = None) -> ControllerId | None:
    """Identify the config's base or teacher. `run_folder` is that of a run that has begun, and so has a copy.

    Return None if there is no such controller, or if the teacher is a checkpoint, which the trainer runs itself.
    """
    if not (name := _named(config, role)):
        return None
    if role == "base" and name == GIVEN:
        return ControllerId("given")
    if is_callable_name(name):
        return ControllerId("callable", name, imports=tuple(plugins.controller_modules(name)))
    is_onnx = name.lower().endswith(".onnx")
    if role == "teacher" and not is_onnx:
        return None
    identity = ControllerId("onnx" if is_onnx else "checkpoint", Path(name).name)
    path = run_folder / identity.file_name(role) if run_folder else _original(name)
    if not path.is_file():
        advice = "Put the run's copy back" if run_folder else "Name a file, a run folder, or 'module:callable'"
        raise InputError(f"'{_SETTINGS[role]}' is {name}, and {path} is no file. {advice}.")
    imports = () if is_onnx else tuple(read_checkpoint(path).snapshot.spec.imports)
    return ControllerId(identity.kind, identity.name, hashlib.sha256(path.read_bytes()).hexdigest(), imports)


def assistance_from(spec: PolicySpec) -> list[Assistance]:
    """List the controllers for the record of what a run was given."""
    return [Assistance(role, 0, 0, identity.digest, name=identity.name) for role, identity in _identities(spec)]


def keep_copies(config: Config, spec: PolicySpec, run_folder: Path) -> None:
    """Copy the controllers' files into a new run's folder."""
    for role, identity in _identities(spec):
        if identity.digest:
            path = _find(identity, role, config, [])
            write_file(run_folder / identity.file_name(role), path.read_bytes())


def load_controllers(spec: PolicySpec, config: Config, folder: Path | None, with_teacher: bool = False) -> Controllers:
    """Load the controllers that a spec names. Their files are looked for in `folder`, and then where the config says.

    Check `spec.imports` for trust first.
    """
    loaded: dict[str, Controller] = {}
    for role, identity in _identities(spec):
        if identity.kind == "callable" and (with_teacher or role == "base"):
            loaded[role] = CallableController(identity.name, spec, role)
        elif identity.digest and (with_teacher or role == "base"):
            path = _find(identity, role, config, [folder / identity.file_name(role)] if folder else [])
            try:
                loaded[role] = _load_file(identity, path, spec, config)
            except ValueError as error:
                raise InputError(f"{path} cannot be this run's {role}: {error}.") from None
    return Controllers(**loaded)


def _load_file(identity: ControllerId, path: Path, spec: PolicySpec, config: Config) -> Controller:
    if identity.kind == "onnx":
        return onnx_controller(path.read_bytes(), spec, config.held_out)
    checkpoint = with_private_settings(read_checkpoint(path), path)
    plugins.require_trust(path, set(checkpoint.snapshot.spec.imports) - set(identity.imports), trusted=False)
    return CheckpointController(Policy(checkpoint.snapshot, checkpoint.config.network), spec, config.held_out)


def _find(identity: ControllerId, role: Role, config: Config, copies: Sequence[Path]) -> Path:
    """Return a file that has the controller's hash."""
    for path in (*copies, _original(str(_named(config, role)))):
        with suppress(OSError):
            if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == identity.digest:
                return path
    place = f" to {copies[0]}" if copies else ""
    raise InputError(
        f"this policy needs its {role}, {identity.describe()}, which is missing here or has changed. "
        f"Copy {identity.file_name(role)} from the run's folder{place}."
    )


def _original(name: str) -> Path:
    return checkpoint_file(Path(name).expanduser())


def _named(config: Config, role: Role) -> str | None:
    return config.policy.base if role == "base" else config.train.teacher


def _identities(spec: PolicySpec) -> list[tuple[Role, ControllerId]]:
    both: list[tuple[Role, ControllerId | None]] = [("base", spec.base), ("teacher", spec.teacher)]
    return [(role, identity) for role, identity in both if identity]
