"""Export a checkpoint's policy. The suffix of OUT chooses the format.

An .onnx file is a whole policy, which takes raw observations and returns actions. A .pt, .safetensors or .npz file
holds only the tensors, and docs/reference/formats.md says how to act with them.

Example: mtsac export runs/first policy.onnx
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
    parser = common.parser("mtsac export", __doc__)
    parser.add_argument("checkpoint", type=Path, metavar="FILE_OR_RUN_DIR", help="a checkpoint, or a run folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="the file to write, which must not exist yet")
    parser.add_argument(
        "--trust-imports",
        action="store_true",
        help="for .onnx: import the user's own network that the checkpoint names",
    )
    arguments = parser.parse_args()
    checkpoint = with_private_settings(read_checkpoint(arguments.checkpoint), arguments.checkpoint)
    snapshot, out = checkpoint.snapshot, arguments.out
    if os.path.lexists(out):
        raise InputError(f"{out} exists. Remove it, or choose another name.")

    if out.suffix.lower() == ".onnx":
        require_extra("an .onnx file", "onnxscript", "onnx")
        from mtsac.acting.onnx import as_onnx
        from mtsac.policy_files import build_policy

        what = "the policy"
        data = as_onnx(build_policy(checkpoint, arguments.checkpoint, arguments.trust_imports))
    else:
        what = f"{len(snapshot.tensors)} tensors"
        data = _encode_tensors(out, snapshot)
    write_file(out, data)
    common.print_result(f"wrote {what} of version {snapshot.version} to {out}")


def _encode_tensors(out: Path, snapshot: Snapshot) -> bytes:
    """Encode a snapshot's tensors in the format that the suffix of `out` names."""
    suffix = out.suffix.lower()
    tensors = dict(sorted(snapshot.tensors.items()))
    file = io.BytesIO()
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
