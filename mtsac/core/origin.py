"""What a score depends on besides the weights. It travels in checkpoints and in the handshake."""

from collections.abc import Iterable
from importlib import metadata
from typing import Literal

from msgspec import Struct, field

from mtsac.core.code import MISSING, SCRIPT, code_hash, imported_libraries
from mtsac.machine import package_version


class Given(Struct, frozen=True):
    """Help that a run has had besides rewards."""

    kind: Literal["files", "scripted", "teacher"]
    episodes: int
    steps: int  # for a teacher, those that it was trained for
    digest: str  # of the rows that they gave, or of the teacher's weights

    def describe(self) -> str:
        if self.kind == "teacher":
            return f"a teacher of {self.steps:,} steps"
        kind = "scripted demonstration" if self.kind == "scripted" else "demonstration"
        return f"{self.episodes:,} {kind}{'s' * (self.episodes != 1)} of {self.steps:,} steps in all"


class Origin(Struct, frozen=True):
    packages: dict[str, str] = field(default_factory=dict)  # the versions of mtsac and of the suites' packages
    code: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's modules
    given: tuple[Given, ...] = ()

    @classmethod
    def of(cls, packages: Iterable[str], modules: Iterable[str]) -> "Origin":
        return cls({name: package_version(name) for name in packages}, {name: code_hash(name) for name in modules})

    def here(self) -> "Origin":
        """The same packages and modules, as this process finds them."""
        code = {name: code_hash(name, like=digest) for name, digest in self.code.items()}
        return Origin({name: package_version(name) for name in self.packages}, code)

    def changes(self) -> list[str]:
        """What differs here that could change a score. mtsac itself keeps earlier releases' policies as they were."""
        others = Origin({name: version for name, version in self.packages.items() if name != "mtsac"}, self.code)
        return others.differences(others.here())

    def differences(self, other: "Origin", ours: str = "then", theirs: str = "now") -> list[str]:
        return self.code_differences(other, ours, theirs) + [
            f"{name} is {other.packages.get(name)} {theirs}, and {version} {ours}"
            for name, version in self.packages.items()
            if other.packages.get(name) != version
        ]

    def code_differences(self, other: "Origin", ours: str = "then", theirs: str = "now") -> list[str]:
        return [
            f"the module '{name}' is not found {theirs}"
            if other.code.get(name, MISSING) == MISSING
            else f"the code of '{name}' differs ({other.code[name]} {theirs}, {digest} {ours})"
            for name, digest in self.code.items()
            if name != SCRIPT and other.code.get(name) != digest  # each process has a script of its own
        ]

    def library_versions(self) -> dict[str, str]:
        """Of the installed libraries that the user's modules import."""
        names = {name for module in self.code for name in imported_libraries(module)}
        distributions = metadata.packages_distributions() if names else {}
        return {package: package_version(package) for name in sorted(names) for package in distributions.get(name, ())}
