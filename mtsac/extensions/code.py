"""A user's modules, with those of their own that they import: their hash, and a copy that outlasts an edit.

They are found by reading, never by importing.
"""

import ast
import functools
import hashlib
import importlib.util
import io
import re
import sys
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import NamedTuple

SCRIPT = "__main__"
MISSING = "not found"
FOLDER = "code"  # of a run's copy
_FRAMEWORKS = frozenset(("mtsac", "collectors", "torch", "numpy", "gymnasium"))

Copy = dict[str, bytes]  # source files by their path, such as "method/loss.py"


class _Source(NamedTuple):
    text: bytes
    is_package: bool
    is_own: bool  # Python source outside of the installed libraries


def code_hash(module: str, like: str = "") -> str:
    """Comments and blank lines do not count, except in a hash `like` the shorter ones of format 2."""
    sources, _ = _walk(module)
    if module not in sources:
        return MISSING
    verbatim = len(like) == 16
    texts = {name: source.text.replace(b"\r\n", b"\n") for name, source in sources.items()}
    texts = texts if verbatim else {name: _without_comments(text) for name, text in texts.items()}
    return hashlib.sha256(repr(sorted(texts.items())).encode()).hexdigest()[: 16 if verbatim else 20]


def imported_libraries(module: str) -> set[str]:
    """The top-level names of the installed packages that `module` is part of, or imports."""
    return _walk(module)[1]


def take_copy(modules: Iterable[str]) -> Copy:
    return {
        name.replace(".", "/") + ("/__init__.py" if source.is_package else ".py"): source.text
        for module in modules
        for name, source in _walk(module)[0].items()
        if source.is_own and name != SCRIPT
    }


def module_of(file: str) -> str:
    """Return the name of the module that has this path in a copy."""
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def read_copy(folder: Path) -> Copy:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


@contextmanager
def pinned(copy: Copy) -> Iterator[None]:
    """Inside, these modules are imported and hashed as the copy has them, whatever becomes of their files."""
    sys.meta_path.insert(0, finder := _Pinned(copy))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _Pinned:
    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._files = {name: _file_of(name) for name in map(module_of, copy)}  # that the copy stands in for

    def source(self, name: str) -> _Source | None:
        for suffix in ("/__init__.py", ".py"):
            if (text := self._copy.get(name.replace(".", "/") + suffix)) is not None:
                return _Source(text, suffix != ".py", True)
        return None

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        source, folder = self.source(name), name.replace(".", "/") + "/"
        if source is None and not any(file.startswith(folder) for file in self._copy):
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _Pinned))
        usual = next(filter(None, others), None)
        if source is None:  # a package without an __init__.py
            return usual or ModuleSpec(name, None, is_package=True)
        if usual and usual.origin and self._files.get(name) not in (None, Path(usual.origin)):
            return None  # the search path has changed, and this is another module of that name, as inside OpenCV
        # It keeps its own __file__, by which modules find their models and other data.
        file = (usual and usual.origin) or (f"{folder}__init__.py" if source.is_package else f"{folder[:-1]}.py")
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, source.text))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


def _without_comments(source: bytes) -> bytes:
    with suppress(SyntaxError, ValueError, tokenize.TokenError):  # an extension module, or a file in mid-edit
        lines = importlib.util.decode_source(source).split("\n")
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.COMMENT:
                lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
        return "\n".join(filter(None, map(str.rstrip, lines))).encode()
    return source


def _walk(root: str) -> tuple[dict[str, _Source], set[str]]:
    sources: dict[str, _Source] = {}
    libraries, seen, pending = set(), set(), [root]
    pins = [finder for finder in sys.meta_path if isinstance(finder, _Pinned)]
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if name in seen or (name != root and top in _FRAMEWORKS | sys.stdlib_module_names):
            continue
        seen.add(name)
        if (source := next(filter(None, (pin.source(name) for pin in pins)), None)) is None:
            if (file := _file_of(name)) is None:
                continue
            if installed := _is_installed(name, file):
                libraries.add(top)
                if top != root.partition(".")[0]:
                    continue
            source = _Source(file.read_bytes(), file.stem == "__init__", file.suffix == ".py" and not installed)
        sources[name] = source
        package = name if source.is_package else name.rpartition(".")[0]
        pending += [name.rpartition(".")[0] or name, *_imports(source.text, package)]
    return sources, libraries


def _is_installed(name: str, file: Path) -> bool:
    """Return whether an installer has put this module here, be it in site-packages or with `pip install --target`."""
    if {"site-packages", "dist-packages"} & set(file.parts):
        return True
    depth = min(name.count(".") + (file.stem == "__init__"), len(file.parents) - 1)
    return file.relative_to(file.parents[depth]).parts[0] in _installed_in(file.parents[depth])


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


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
