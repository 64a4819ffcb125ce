"""Train, score and export multi-task policies. Run `mtsac COMMAND --help` for a command's options."""

import importlib.util
import sys

import mtsac
from mtsac.cli import common
from mtsac.errors import InputError

# Each command's module and summary. Only the module of the chosen command is imported.
COMMANDS = {
    "train": ("mtsac.cli.train", "train a policy, or resume a run"),
    "config": ("mtsac.cli.config", "print every setting of a config, with its source"),
    "sweep": ("mtsac.cli.sweep", "train with several seeds and settings"),
    "report": ("mtsac.cli.report", "compare runs in tables and plots"),
    "inspect": ("mtsac.cli.inspect", "show what a checkpoint holds, or compare two checkpoints"),
    "evaluate": ("collectors.evaluate", "score a checkpoint, or join a run as an evaluator"),
    "export": ("mtsac.cli.export", "write a policy as ONNX, or as plain tensors"),
    "record": ("collectors.record", "record episodes as a dataset"),
    "episodes": ("mtsac.cli.episodes", "list, view, drop or relabel the episodes of a dataset or a run"),
    "convert": ("mtsac.cli.convert", "turn a Soft-Module config into an mtsac config"),
    "collect": ("collectors.collect", "join a run as a collector"),
    "gradients": ("collectors.gradients", "join an A3C run as a worker"),
}


def dispatch() -> None:
    """Run the command that the first argument names."""
    parser = common.parser("mtsac", __doc__)
    parser.epilog = "commands:\n" + "\n".join(f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items())
    parser.add_argument("--version", action="version", version=f"mtsac {mtsac.__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the commands below")
    module, _ = COMMANDS[parser.parse_args(sys.argv[1:2]).command]
    if not importlib.util.find_spec("torch"):
        raise InputError("this is a robot's small install. Run `mtsac` on the trainer's computer, which has all of it.")
    del sys.argv[1]
    importlib.import_module(module).main()


def main() -> None:
    if not sys.flags.safe_path and "" not in sys.path:
        sys.path.insert(0, "")  # find the user's modules in the current folder, as `python -m` does
    common.main(dispatch)


if __name__ == "__main__":
    main()
