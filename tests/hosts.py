"""Two hosts on one machine: network namespaces joined by one link, with no route out."""

import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    """One network namespace. Put `prefix` before a command to run it there."""

    def __init__(self, address):
        self.name, self.address = f"mtsac-{secrets.token_hex(3)}", address
        self.prefix = ("ip", "netns", "exec", self.name)

    def ip(self, *arguments):
        return subprocess.run([*self.prefix, "ip", *arguments], check=True, capture_output=True, text=True).stdout

    def processes(self, word=""):
        """List the host's processes whose command line contains `word`."""
        found = []
        for pid in ip("netns", "pids", self.name).split():
            with suppress(psutil.Error):
                if word in " ".join((process := psutil.Process(int(pid))).cmdline()):
                    found.append(process)
        return found

    def power_off(self):
        for process in self.processes():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)


@contextmanager
def two_hosts():
    hosts = Host("10.77.0.1"), Host("10.77.0.2")
    with ExitStack() as stack:
        for host in hosts:
            ip("netns", "add", host.name)
            stack.callback(ip, "netns", "delete", host.name)
            stack.callback(host.power_off)
        hosts[0].ip("link", "add", "link0", "type", "veth", "peer", "name", "link0", "netns", hosts[1].name)
        for host in hosts:
            host.ip("address", "add", f"{host.address}/24", "dev", "link0")
            host.ip("link", "set", "link0", "up")
            host.ip("link", "set", "lo", "up")
            assert "default" not in host.ip("route")
        yield hosts
