"""Write a checkpoint's tensors as a plain torch state_dict, which `torch.load` reads with its safe default.

The state_dict alone does not say how to make features or hold actions: docs/formats.md does.
"""

from pathlib import Path

from mtsac import cli
from mtsac.errors import InputError
from mtsac.store.checkpoint import read_checkpoint
from mtsac.store.files import replacing


def main() -> None:
    parser = cli.parser("mtsac.export", __doc__)
    parser.add_argument("checkpoint", type=Path, metavar="FILE_OR_RUN_DIR")
    parser.add_argument("out", type=Path, metavar="OUT.pt")
    arguments = parser.parse_args()
    snapshot = read_checkpoint(arguments.checkpoint).snapshot
    if arguments.out.exists():
        raise InputError(f"{arguments.out} exists. Remove it, or choose another name.")

    import torch

    with replacing(arguments.out) as file:
        torch.save({name: torch.tensor(array) for name, array in sorted(snapshot.tensors.items())}, file)
    cli.print_result(f"wrote {len(snapshot.tensors)} tensors of version {snapshot.version} to {arguments.out}")


if __name__ == "__main__":
    cli.main(main)
