"""What the workers' commands share: their options, and the start that those lead to."""

import argparse
import pkgutil
from pathlib import Path

from mtsac.cli import common
from mtsac.records.experience import Role
from mtsac.wire.client import PATIENCE_SECONDS, Client

CONNECT_HELP = "a run folder, or a copy of its connection.json"
# By name, because they are slow to load: a mistake in the options is reported without that wait.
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
    group.add_argument("--name", help="how the trainer knows this worker; must be unique (default: made up)")
    group.add_argument("--quiet", action="store_true", help="print only warnings and errors")
    group.add_argument("--nice", type=int, default=0, help="lower this process's priority by so much")


def run_command(role: Role, description: str | None) -> None:
    parser = common.parser(f"collectors.{role}", description)
    parser.add_argument("--connect", required=True, metavar="RUN_DIR", help=CONNECT_HELP)
    parser.add_argument("--trust-imports", action="store_true", help="import what someone else's trainer names")
    add_worker_options(parser)
    run_worker(role, parser.parse_args())


def run_worker(role: Role, arguments: argparse.Namespace) -> None:
    common.end_tidily_on_signals()
    if arguments.quiet:
        common.set_quiet()
    client = Client(Path(arguments.connect), role, arguments.name, arguments.patience, arguments.trust_imports)

    from collectors.worker import work_until_the_end

    work_until_the_end(client, pkgutil.resolve_name(JOBS[role]), arguments.nice)
