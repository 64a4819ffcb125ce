"""Train every combination of settings with every seed, and write a report. The same command resumes a sweep.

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
    from mtsac.sweeping.launching import on_ray, on_slurm, on_this_machine
    from mtsac.sweeping.progress import run_trials
    from mtsac.sweeping.trials import plan_trials

    if arguments.slurm and arguments.on != "slurm":
        raise InputError("--slurm has no effect without --on slurm.")
    trials = plan_trials(
        arguments.config, arguments.seeds, arguments.vary, arguments.variants, arguments.set, arguments.out
    )
    freeze(trials, arguments.out)

    cpus_per_run = arguments.cpus_per_run
    runs_at_once = arguments.parallel or max(usable_cpus() // cpus_per_run, 1)
    if arguments.on == "slurm":
        backend = on_slurm(arguments.out / "slurm", cpus_per_run, arguments.slurm)
    elif arguments.on == "ray":
        backend = on_ray(arguments.ray_address, local_cpus=runs_at_once * cpus_per_run)
    else:
        backend = on_this_machine(runs_at_once)
    failures = run_trials(trials, backend, cpus_per_run)

    common.print_result(write_report([arguments.out], arguments.out / "report"))
    if failures:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in failures.items())
        raise RunError(f"{len(failures)} of {len(trials)} runs failed. The same command tries them again.{causes}")


def _parser() -> argparse.ArgumentParser:
    parser = common.parser("mtsac sweep", __doc__)
    add = parser.add_argument
    add("--config", required=True, help="a YAML or JSON file, or the name of a shipped config")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the runs and the report")
    add("--seeds", type=int, nargs="+", metavar="SEED", help="the seeds to train with (default: the config's)")
    add("--vary", action="append", default=[], metavar="KEY=A,B", help="try each of these values; repeatable")
    add("--variants", type=Path, metavar="FILE", help="YAML that maps each method's name to its settings")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting in all runs; repeatable")
    add("--cpus-per-run", type=common.positive_int, default=1, metavar="N", help="default: 1, which trains inline")
    add("--parallel", type=common.positive_int, metavar="N", help="local runs at once (default: as the CPUs allow)")
    add("--on", choices=("local", "slurm", "ray"), default="local", help="where to train; a cluster must share DIR")
    add("--slurm", action="append", default=[], metavar="KEY=VALUE", help="for submitit, such as timeout_min=120")
    add("--ray-address", metavar="HOST:PORT", help="the Ray cluster to use (default: start a local one)")
    return parser
