"""Starts real trainer processes quickly, by forking them from a server process that has imported torch already.

A new Python needs about three seconds of CPU to import the trainer. A forked trainer needs a tenth of a second.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import sys
from unittest import mock

from helpers import ROOT, TESTS, Command

_PRELOADED = ["mtsac.service.start", "mtsac.agents.off_policy", "mtsac.datasets.journal", "forking"]
_PYTHONPATH = os.pathsep.join(map(str, (ROOT, TESTS)))


def fork_trainer(lab, settings=None, run=None, preamble="", **variables):
    """Do what `lab.train` does. `preamble` is code to run first in the trainer's process."""
    config = lab.config_file(settings)
    arguments = ["mtsac.train", "--config", str(config), "--run-dir", str(run or lab.run)]
    trainer = ForkedCommand(arguments, lab.folder / f"process-{len(lab._started)}", preamble, variables)
    lab._started.append(trainer)
    return trainer


class ForkedCommand(Command):
    """A `Command` for `python -m module`, whose process is forked."""

    def __init__(self, arguments, stem, preamble, variables):
        self.args = arguments
        self._files = stem.with_suffix(".out"), stem.with_suffix(".err")
        for file in self._files:
            file.touch()
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        with mock.patch.dict(os.environ, PYTHONPATH=_PYTHONPATH):
            multiprocessing.forkserver.ensure_running()
            variables = {**os.environ, **variables}
        self._process = context.Process(target=_run_module, args=(arguments, self._files, preamble, variables))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_module(arguments, output_files, preamble, variables):
    """Set the forked process up as `python -m` would, and run the module."""
    for descriptor, file in enumerate(output_files, 1):
        os.dup2(os.open(file, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(output_files[0].parent)
    sys.path.insert(0, os.getcwd())
    sys.argv = arguments
    exec(preamble, {})
    runpy.run_module(arguments[0], run_name="__main__")
