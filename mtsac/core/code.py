"""The hash of a user's module, with those of their own that it imports. Found by reading, never by importing."""

import ast
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

SCRIPT = "__main__"
MISSING = "not found"

_FRAMEWORKS = frozenset(("mtsac", "collectors", "torch", "numpy", "gymnasium"))


def code_hash(module: str) -> str:
    sources, _ = _walk(module)
    if module not in sources:
        return MISSING
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]


def imported_libraries(module: str) -> set[str]:
    """The top-level names of the installed packages that `module` is part of, or imports."""
    return _walk(module)[1]


def _walk(root: str) -> tuple[dict[str, bytes], set[str]]:
    sources: dict[str, bytes] = {}
    libraries, seen, pending = set(), set(), [root]
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if name in seen or (name != root and top in _FRAMEWORKS | sys.stdlib_module_names):
            continue
        seen.add(name)
        if (file := _file_of(name)) is None:
            continue
        if {"site-packages", "dist-packages"} & set(file.parts):
            libraries.add(top)
            if top != root.partition(".")[0]:
                continue
        sources[name] = file.read_bytes().replace(b"\r\n", b"\n")
        package = name if file.stem == "__init__" else name.rpartition(".")[0]
        pending += [name.rpartition(".")[0] or name, *_imports(sources[name], package)]
    return sources, libraries


def _file_of(name: str) -> Path | None:
    if name == SCRIPT:
        origin = getattr(sys.modules[SCRIPT], "__file__", None)  # a notebook has none
    else:
        origin = spec.origin if (spec := _spec_of(name)) else None
    return Path(origin) if origin and Path(origin).is_file() else None


def _spec_of(name: str) -> ModuleSpec | None:
    parent, _, child = name.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(name)  # which would import the parents of a dotted name
        except (ImportError, ValueError):
            return None
    folders = package.submodule_search_locations if (package := _spec_of(parent)) else None
    return PathFinder.find_spec(child, list(folders)) if folders else None


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # an extension module, or a file in the middle of an edit
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
                base = ".".join(filter(None, [anchor, node.module]))
                yield from [base, *(f"{base}.{alias.name}" for alias in node.names)]
            case ast.Constant(value=str(text)) if re.fullmatch(r"\w[\w.]*:\w+", text):  # a registered entry point
                yield text.partition(":")[0]
