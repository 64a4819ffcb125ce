"""Identifies a *controller*: a frozen policy that a run is given, as `policy.base` or as `train.teacher`."""

from typing import Literal

from msgspec import Struct

from mtsac.settings.schema import GIVEN

Role = Literal["base", "teacher"]
Kind = Literal["given", "callable", "onnx", "checkpoint"]


class ControllerId(Struct, frozen=True, omit_defaults=True):
    """Says which controller a policy was trained with. It holds no path, and none of the controller's weights."""

    kind: Kind
    name: str = GIVEN  # "module:callable", or the name that the file had
    digest: str = ""  # the SHA-256 hash of the file. A module's hash is in the checkpoint's origin.
    imports: tuple[str, ...] = ()  # the user's modules that loading it imports

    def file_name(self, role: Role) -> str:
        """Return the name of the file's copy in a run folder."""
        return f"{role}.onnx" if self.kind == "onnx" else f"{role}.safetensors"

    def describe(self) -> str:
        if self.kind == "given":
            return "whose actions the caller gave"
        return f"{self.name} (SHA-256 {self.digest[:12]})" if self.digest else self.name
