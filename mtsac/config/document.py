"""Parses YAML or JSON into plain values, and remembers the line of each value for error messages.

A document's size and depth are limited, so that a wrong or hostile file cannot exhaust the memory.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from mtsac.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 200_000  # all three limits also apply after aliases are expanded

_TAG = "tag:yaml.org,2002:"


@dataclass
class Document:
    """The parsed content of a file or of an override."""

    name: str
    value: Any = None
    lines: dict[str, int] = field(default_factory=dict)  # by path, such as "train.seed" or "tasks[0]"

    def place(self, path: str) -> str:
        """Return "file:line" for the value at `path`, or only the file's name if the line is unknown."""
        return f"{self.name}:{self.lines[path]}" if path in self.lines else self.name


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}.") from None
    return parse_document(data, str(path))


def parse_document(data: bytes, name: str) -> Document:
    """Parse YAML or JSON. `name` says where the text came from, for error messages."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: larger than the limit of {MAX_BYTES // 2**20} MiB. Is it the right file?")
    try:
        _refuse_deep_nesting(data, name)
        yaml = YAML(typ="safe", pure=True)
        root = yaml.compose(data)
    except MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{name}:{line}: {error.problem}. {_syntax_advice(error)}") from None
    except (YAMLError, ValueError, AssertionError) as error:
        cause = str(error).splitlines()[0] if str(error) else "not YAML"
        raise InputError(f"{name}: {cause}. Save it as YAML or JSON, in UTF-8.") from None
    document = Document(name)
    if root is not None:
        document.value = _Builder(document, yaml).build(root, "", 0)
    return document


def _syntax_advice(error: MarkedYAMLError) -> str:
    """Suggest a repair for a syntax error. Text that was pasted from a web page has typical faults."""
    if "\\t" in str(error.problem):
        return "Indent with spaces, not tabs."
    for number, line in enumerate(getattr(error.problem_mark, "buffer", "").splitlines(), 1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:  # it is invisible, and the parser blames a later line
            return f"Line {number} has a no-break space: type an ordinary one."
        if line.startswith("```"):
            return f"Remove the Markdown fence on line {number}."
    return "Check the YAML syntax there."


def _refuse_deep_nesting(data: bytes, name: str) -> None:
    """Check the depth on the flat stream of events, before the recursive parser can overflow the stack."""
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(data):
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise InputError(f"{name}:{event.start_mark.line + 1}: nested deeper than the limit of {MAX_DEPTH}.")


class _Builder:
    """Turns YAML's nodes into plain values, while it counts their size and records their lines."""

    def __init__(self, document: Document, yaml: YAML) -> None:
        self._document = document
        self._yaml = yaml
        self._values = 0
        self._bytes = 0

    def build(self, node: nodes.Node, path: str, depth: int) -> Any:
        self._count(node, depth)
        self._document.lines.setdefault(path, node.start_mark.line + 1)
        kind = str(node.tag).removeprefix(_TAG)
        if kind == "map" and isinstance(node, nodes.MappingNode):
            return self._mapping(node, path, depth)
        if kind == "seq" and isinstance(node, nodes.SequenceNode):
            return [self.build(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, nodes.ScalarNode) and kind in ("str", "timestamp"):
            return self._text(node)
        if isinstance(node, nodes.ScalarNode) and kind in ("null", "bool", "int", "float"):
            return self._scalar(node, path)
        raise self._error(node, f"the YAML tag '{kind}' is not supported. Write a plain value.")

    def _count(self, node: nodes.Node, depth: int) -> None:
        self._values += 1
        self._bytes += len(node.value) if isinstance(node, nodes.ScalarNode) else 0
        if self._values > MAX_VALUES or self._bytes > MAX_BYTES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values, {MAX_BYTES // 2**20} MiB or {MAX_DEPTH} levels"
            raise self._error(node, f"with its aliases expanded, this passes the limit of {limits}.")

    def _text(self, node: nodes.Node) -> str:
        """Return a node's text. JSON writes a character such as an emoji as two escapes, which this joins."""
        try:
            return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._error(node, "this text has half of an escaped character.") from None

    def _scalar(self, node: nodes.Node, path: str) -> Any:
        try:
            value = self._yaml.constructor.construct_object(node)
        except (ValueError, KeyError, IndexError):
            raise self._error(node, f"'{path}': cannot read '{node.value[:40]}'.") from None
        if isinstance(value, float) and not math.isfinite(value):
            raise self._error(node, f"'{path}' must be a finite number, not {node.value}.")
        return value

    def _mapping(self, node: nodes.Node, path: str, depth: int) -> dict[str, Any]:
        """Build a mapping. Its own keys win over the keys that it merges in with `<<`."""
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, nodes.ScalarNode):
                raise self._error(key, "a key must be plain text.")
            if str(key.tag) == _TAG + "merge":
                for source in value.value if isinstance(value, nodes.SequenceNode) else [value]:
                    if not isinstance(inherited := self.build(source, path, depth + 1), dict):
                        raise self._error(key, "'<<' merges mappings only.")
                    merged = inherited | merged
                continue
            self._count(key, depth)
            name = self._text(key)
            child = f"{path}.{name}" if path else name
            if name in own:
                first = self._document.lines[child]
                raise self._error(key, f"duplicate key '{child}', first set on line {first}. Keep one of them.")
            self._document.lines[child] = key.start_mark.line + 1
            own[name] = self.build(value, child, depth + 1)
        return merged | own

    def _error(self, node: nodes.Node, text: str) -> InputError:
        return InputError(f"{self._document.name}:{node.start_mark.line + 1}: {text}")
