"""Hashes and copies of a user's own modules, including the other modules of theirs that those import.

The hash tells whether the code behind a score has changed. The copy lets a run keep its code while the user edits the
files. Modules are found by reading their source, and never by importing them, so no code runs here.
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
MISSING = "not found"  # the hash of a module that cannot be found
FOLDER = "code"  # in a run folder: where the copy lies
_FRAMEWORKS = frozenset(("mtsac", "collectors", "torch", "numpy", "gymnasium"))  # imports that are never followed

Copy = dict[str, bytes]  # source files by their relative path, such as "method/loss.py"


class _Source(NamedTuple):
    text: bytes
    is_package: bool
    is_own: bool  # it is Python source, and belongs to no installed library


class _Dependencies(NamedTuple):
    sources: dict[str, _Source]  # by module name
    libraries: set[str]  # the top-level names of installed packages


def code_hash(module: str) -> str:
    """Hash a module and the user's modules that it imports. Comments and blank lines do not count."""
    sources = read_sources(module)
    if module not in sources:
        return MISSING
    stripped = {name: _without_comments(text) for name, text in sources.items()}
    return hashlib.sha256(repr(sorted(stripped.items())).encode()).hexdigest()[:20]


def read_sources(module: str) -> dict[str, bytes]:
    """Return the source of a module and of the user's modules that it imports, by name and with Unix line ends."""
    return {name: source.text.replace(b"\r\n", b"\n") for name, source in _follow_imports(module).sources.items()}


def imported_libraries(module: str) -> set[str]:
    """Return the top-level names of the installed packages that `module` imports, or belongs to."""
    return _follow_imports(module).libraries


def take_copy(modules: Iterable[str]) -> Copy:
    """Read the user's own source files that these modules need. The main script and libraries are left out."""
    return {
        name.replace(".", "/") + ("/__init__.py" if source.is_package else ".py"): source.text
        for module in modules
        for name, source in _follow_imports(module).sources.items()
        if source.is_own and name != SCRIPT
    }


def module_of(file: str) -> str:
    """Return the name of the module that has this path in a copy."""
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def read_copy(folder: Path) -> Copy:
    """Read a copy from a run's `code` folder. A missing folder gives an empty copy."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(folder.rglob("*.py"))}


@contextmanager
def pinned(copy: Copy) -> Iterator[None]:
    """Import and hash the modules of `copy` from that copy inside this block, whatever happens to their files."""
    finder = _CopyFinder(copy)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _CopyFinder:
    """An import hook that serves modules from a copy."""

    def __init__(self, copy: Copy) -> None:
        self._copy = copy
        self._original_files = {name: _file_of(name) for name in map(module_of, copy)}

    def source(self, name: str) -> _Source | None:
        path = name.replace(".", "/")
        for file, is_package in ((f"{path}/__init__.py", True), (f"{path}.py", False)):
            if file in self._copy:
                return _Source(self._copy[file], is_package, is_own=True)
        return None

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        source = self.source(name)
        stem = name.replace(".", "/")
        if source is None and not any(file.startswith(f"{stem}/") for file in self._copy):
            return None

        other_finders = [finder for finder in sys.meta_path if not isinstance(finder, _CopyFinder)]
        usual_spec = next(filter(None, (finder.find_spec(name, path) for finder in other_finders)), None)
        if source is None:  # a package without an __init__.py
            return usual_spec or ModuleSpec(name, None, is_package=True)

        usual_file = usual_spec.origin if usual_spec else None
        if usual_file and self._original_files.get(name) not in (None, Path(usual_file)):
            return None  # sys.path has changed, and another module of this name is meant. OpenCV loads itself so.
        # The module keeps its real __file__, because modules use that to find their models and other data.
        file = usual_file or (f"{stem}/__init__.py" if source.is_package else f"{stem}.py")
        return importlib.util.spec_from_file_location(name, file, loader=_CopyLoader(name, file, source.text))


class _CopyLoader(SourceFileLoader):
    """Runs the copied source in place of the file's."""

    def __init__(self, name: str, file: str, text: bytes) -> None:
        super().__init__(name, file)
        self._text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._text, self.path, "exec", dont_inherit=True)


def _without_comments(source: bytes) -> bytes:
    """Strip comments and blank lines. A compiled extension, or a file that does not parse, is returned unchanged."""
    with suppress(SyntaxError, ValueError, tokenize.TokenError):
        lines = importlib.util.decode_source(source).split("\n")
        for token in tokenize.tokenize(io.BytesIO(source).readline):
            if token.type == tokenize.COMMENT:
                line_number, column = token.start
                lines[line_number - 1] = lines[line_number - 1][:column]
        return "\n".join(line.rstrip() for line in lines if line.strip()).encode()
    return source


def _follow_imports(root: str) -> _Dependencies:
    """Collect the module `root` and all that it imports. A library is read only if `root` itself belongs to it."""
    found = _Dependencies({}, set())
    copies = [finder for finder in sys.meta_path if isinstance(finder, _CopyFinder)]
    visited, to_visit = set(), [root]
    while to_visit:
        name = to_visit.pop()
        top_level = name.partition(".")[0]
        is_framework = top_level in _FRAMEWORKS or top_level in sys.stdlib_module_names
        if name in visited or (is_framework and name != root):
            continue
        visited.add(name)

        source = next(filter(None, (copy.source(name) for copy in copies)), None)
        if source is None:
            if (file := _file_of(name)) is None:
                continue
            if is_installed := _is_installed(name, file):
                found.libraries.add(top_level)
                if top_level != root.partition(".")[0]:
                    continue
            is_own = file.suffix == ".py" and not is_installed
            source = _Source(file.read_bytes(), is_package=file.stem == "__init__", is_own=is_own)
        found.sources[name] = source

        parent = name.rpartition(".")[0]
        if parent:
            to_visit.append(parent)  # importing a module also runs its package's __init__.py
        to_visit += _imported_names(source.text, package=name if source.is_package else parent)
    return found


def _is_installed(name: str, file: Path) -> bool:
    """Return whether an installer has put this module here, be it in site-packages or with `pip install --target`."""
    if {"site-packages", "dist-packages"} & set(file.parts):
        return True
    depth = name.count(".") + (file.stem == "__init__")
    search_folder = file.parents[min(depth, len(file.parents) - 1)]  # the entry of sys.path that holds the module
    return file.relative_to(search_folder).parts[0] in _installed_in(search_folder)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """Return the names of the files and folders that installers say they have put into `folder`."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return {re.split("[/,]", line)[0] for record in records for line in record.splitlines()}


def _file_of(name: str) -> Path | None:
    if name == SCRIPT:
        origin = getattr(sys.modules[SCRIPT], "__file__", None)  # a notebook has no file
    else:
        spec = _spec_of(name)
        origin = spec.origin if spec else None
    return Path(origin) if origin and Path(origin).is_file() else None


def _spec_of(name: str) -> ModuleSpec | None:
    """Find a module without importing anything. `importlib.util.find_spec` would import a dotted name's packages."""
    parent, _, child = name.rpartition(".")
    if not parent:
        try:
            return importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
    package = _spec_of(parent)
    folders = package.submodule_search_locations if package else None
    return PathFinder.find_spec(child, list(folders)) if folders else None


def _imported_names(source: bytes, package: str) -> Iterator[str]:
    """Yield every name in `source` that may be an imported module. Relative imports start from `package`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a compiled extension, or a file in the middle of an edit
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
                base = ".".join(filter(None, [anchor, node.module]))
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Constant(value=str(text)) if re.fullmatch(r"\w[\w.]*:\w+", text):  # an entry point, "module:Class"
                yield text.partition(":")[0]
