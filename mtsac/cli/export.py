"""Export a checkpoint's policy in the format that OUT's suffix names.

.onnx is a whole policy, with its features, statistics and action bounds. .pt, .safetensors and .npz hold only the
tensors, and docs/reference/formats.md says how to act with them.
"""

import io
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from mtsac.cli import common
from mtsac.errors import InputError, require_extra
from mtsac.records.snapshot import Snapshot
from mtsac.store.checkpoint import read_checkpoint, with_private_settings
from mtsac.store.files import write_file


def main() -> None:
    parser = common.parser("mtsac.export", __doc__)
    parser.add_argument("checkpoint", type=Path, metavar="FILE_OR_RUN_DIR")
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument(
        "--trust-imports", action="store_true", help="for .onnx, import the network that the file names"
    )
    arguments = parser.parse_args()
    checkpoint = with_private_settings(read_checkpoint(arguments.checkpoint), arguments.checkpoint)
    snapshot, out = checkpoint.snapshot, arguments.out
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Remove it, or choose another name.")

    if out.suffix.lower() == ".onnx":
        require_extra("an .onnx file", "onnxscript", "onnx")
        from mtsac.acting.onnx import as_onnx
        from mtsac.policy_files import policy_of

        what, data = "the policy", as_onnx(policy_of(checkpoint, arguments.checkpoint, arguments.trust_imports))
    else:
        what, data = f"{len(snapshot.tensors)} tensors", _tensors_as(out, snapshot)
    write_file(out, data)
    common.print_result(f"wrote {what} of version {snapshot.version} to {out}")


def _tensors_as(out: Path, snapshot: Snapshot) -> bytes:
    suffix, tensors, file = out.suffix.lower(), dict(sorted(snapshot.tensors.items())), io.BytesIO()
    if suffix == ".safetensors":
        return safetensors.numpy.save(tensors)
    if suffix == ".npz":
        np.savez(file, allow_pickle=False, **tensors)
    elif suffix == ".pt":
        import torch

        torch.save({name: torch.tensor(array) for name, array in tensors.items()}, file)
    else:
        raise InputError(f"{out}: mtsac cannot write that kind of file. Use .onnx, .pt, .safetensors or .npz.")
    return file.getvalue()
