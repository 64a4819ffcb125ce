"""Prints the oldest version of each library that setup.cfg admits, as pins for pip."""

import configparser
import re
from pathlib import Path

NOT_RUN = "dev", "peers", "ray", "robot"  # Ray's tests need root, and the last is only for an example

setup = configparser.ConfigParser(interpolation=None)
setup.read(Path(__file__).parent.parent / "setup.cfg")
extras = [text for name, text in setup["options.extras_require"].items() if name not in NOT_RUN]
for name, version in re.findall(r"(\S+)>=(\S+)", "\n".join([setup["options"]["install_requires"], *extras])):
    print(f"{name}=={version}")
