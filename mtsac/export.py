"""Export a checkpoint's policy in the format that OUT's suffix names.

.onnx is a whole policy, with its features, statistics and action bounds. .pt, .safetensors and .npz hold only the
tensors, and docs/formats.md says how to act with them.
"""

import io
import mimetypes
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from mtsac import cli
from mtsac.core.snapshot import Snapshot
from mtsac.errors import InputError, require_extra
from mtsac.store.checkpoint import read_checkpoint, with_private_settings
from mtsac.store.files import write_file

# Suffixes that torch archives commonly have, although others use them too; and formats that the system may not know.
_TORCH = (".zip", ".bin", ".tar", ".pt", ".pth", ".ckpt", ".pkl")
_OTHERS = ".ort .pt2 .pte .jit .ts .h5 .hdf5 .keras .pb .tflite .mlmodel .engine .trt .gguf .npy .yaml .yml .msgpack"


def main() -> None:
    parser = cli.parser("mtsac.export", __doc__)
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
        from mtsac.policy.onnx import as_onnx
        from mtsac.policy_files import policy_of

        what, data = "the policy", as_onnx(policy_of(checkpoint, arguments.checkpoint, arguments.trust_imports))
    else:
        what, data = f"{len(snapshot.tensors)} tensors", _tensors_as(out, snapshot)
    write_file(out, data)
    cli.print_result(f"wrote {what} of version {snapshot.version} to {out}")


def _tensors_as(out: Path, snapshot: Snapshot) -> bytes:
    suffix, tensors, file = out.suffix.lower(), dict(sorted(snapshot.tensors.items())), io.BytesIO()
    if suffix == ".safetensors":
        return safetensors.numpy.save(tensors)
    if suffix == ".npz":
        np.savez(file, allow_pickle=False, **tensors)
    elif suffix not in _TORCH and (
        suffix in _OTHERS.split() or suffix in mimetypes.types_map or suffix in mimetypes.encodings_map
    ):
        raise InputError(f"{out}: mtsac cannot write {suffix} files. Use .onnx, .pt, .safetensors or .npz.")
    else:
        import torch

        torch.save({name: torch.tensor(array) for name, array in tensors.items()}, file)
    return file.getvalue()


if __name__ == "__main__":
    cli.main(main)
