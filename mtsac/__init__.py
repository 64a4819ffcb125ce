"""Off-policy multi-task reinforcement learning, whose best checkpoint holds the weights that earned its score.

`__init__.pyi` lists the public names. Each name is imported when it is first used, so `import mtsac` is quick and does
not load torch.
"""

import sys
from typing import Any

import lazy_loader

if sys.platform == "win32":
    raise ImportError("mtsac runs on Linux and macOS. On Windows, use WSL.")

_import_public_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from mtsac.machine import package_version

        return package_version("mtsac")
    return _import_public_name(name)
