"""The options and the start-up that the commands of all workers share."""

import argparse
import pkgutil
from pathlib import Path

from mtsac.cli import common
from mtsac.records.experience import Role
from mtsac.wire.client import PATIENCE_SECONDS, Client

CONNECT_HELP = "a run folder, or a copy of its connection.json"
# The classes are given by name because they are slow to load. A wrong option is reported without that wait.
JOBS: dict[Role, str] = {
    "collect": "collectors.collector:Collector",
    "evaluate": "collectors.evaluator:Evaluator",
    "gradients": "collectors.gradient_worker:GradientWorker",
}


def add_worker_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --connect")
    group.add_argument(
        "--patience", type=float, default=PATIENCE_SECONDS, metavar="SECONDS",
        help="give up after this long without a trainer (default: %(default).0f)",
    )  # fmt: skip
    group.add_argument("--name", help="how the trainer knows this worker; must be unique (default: a generated name)")
    group.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    group.add_argument("--nice", type=int, default=0, help="lower this process's priority by this much")


def run_command(role: Role, description: str | None) -> None:
    """Parse the command line of a worker that only works for a live run, and run that worker."""
    parser = common.parser(f"mtsac {role}", description)
    parser.add_argument("--connect", required=True, metavar="RUN_DIR", help=CONNECT_HELP)
    parser.add_argument(
        "--trust-imports", action="store_true", help="import the modules that someone else's trainer names"
    )
    add_worker_options(parser)
    run_worker(role, parser.parse_args())


def run_worker(role: Role, arguments: argparse.Namespace) -> None:
    """Connect to the run that the arguments name, and work until it is over."""
    common.end_tidily_on_signals()
    if arguments.quiet:
        common.set_quiet()
    client = Client(Path(arguments.connect), role, arguments.name, arguments.patience, arguments.trust_imports)

    from collectors.worker import work_until_the_end

    work_until_the_end(client, pkgutil.resolve_name(JOBS[role]), arguments.nice)
