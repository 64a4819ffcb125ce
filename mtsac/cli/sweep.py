"""Train every seed of every combination of settings, and end with the report. The same command resumes.

Example: python -m mtsac.sweep --config mt10.yaml --seeds 0 1 2 --vary network.family=mlp,multihead --out runs/heads
"""

import argparse
from pathlib import Path

from mtsac.cli import common
from mtsac.errors import InputError, RunError, require_extra
from mtsac.machine import usable_cpus


def main() -> None:
    arguments = _parser().parse_args()
    common.use_one_thread()
    require_extra("a sweep's report", "matplotlib", "report")
    from mtsac.reporting.writing import write_report
    from mtsac.sweeping.freezing import freeze
    from mtsac.sweeping.places import PLACES
    from mtsac.sweeping.progress import carry_out
    from mtsac.sweeping.trials import plan_trials

    if arguments.slurm and arguments.on != "slurm":
        raise InputError("--slurm has no effect without --on slurm.")
    trials = plan_trials(
        arguments.config, arguments.seeds, arguments.vary, arguments.variants, arguments.set, arguments.out
    )
    at_once = arguments.parallel or max(usable_cpus() // arguments.cpus_per_run, 1)
    freeze(trials, arguments.out)
    failures = carry_out(trials, lambda: PLACES[arguments.on](at_once, arguments), arguments.cpus_per_run)
    common.print_result(write_report([arguments.out], arguments.out / "report"))
    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise RunError(f"{len(failures)} of {len(trials)} runs failed. The same command tries them again.{causes}")


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("mtsac.sweep", __doc__)
    add = parser.add_argument
    add("--config", required=True, help="a YAML or JSON file, or the name of a shipped config")
    add("--out", type=Path, required=True, metavar="DIR", help="for the run folders and the report")
    add("--seeds", type=int, nargs="+", metavar="SEED", help="default: the config's")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="a YAML list without its brackets; repeatable")
    add("--variants", type=Path, metavar="FILE", help="YAML that maps each method's name to its settings")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting in all; repeatable")
    add("--cpus-per-run", type=common.positive_int, default=1, metavar="N", help="with 1, the default, runs are inline")
    add("--parallel", type=common.positive_int, metavar="N", help="runs at once here (default: as the CPUs allow)")
    add("--on", choices=("local", "slurm", "ray"), default="local", help="where they run; a cluster must share DIR")
    add("--slurm", action="append", default=[], metavar="KEY=VALUE", help="for submitit, such as timeout_min=120")
    add("--ray-address", metavar="HOST:PORT", help="without it, a local Ray starts")
    return parser
