"""What a score depends on besides the weights. It travels in checkpoints and in the handshake."""

from collections.abc import Iterable
from importlib import metadata
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from mtsac.extensions.code import MISSING, SCRIPT, code_hash, imported_libraries
from mtsac.machine import package_version

AssistanceKind = Literal["files", "scripted", "loop", "corrections", "teacher", "policy"]


class Assistance(Struct, frozen=True, omit_defaults=True):
    """Help that a run has had besides rewards.

    Demonstrations come from `files`, from `scripted` experts or from a user's `loop`. A `policy` is one to start from.
    """

    kind: AssistanceKind
    episodes: int
    steps: int  # for a teacher or a policy, those that it was trained for
    digest: str  # of the rows or the weights. For a loop's help, the id of the first such episode.
    # Only of files, and since format 4:
    labels: str | None = None  # a checksum of how each episode ended, and whether it succeeded
    starts: str | None = None  # the fingerprint of each first observation, with spaces between

    def describe(self) -> str:
        if self.kind in ("teacher", "policy"):
            return f"a {'teacher' if self.kind == 'teacher' else 'starting policy'} of {self.steps:,} steps"
        plural = "s" * (self.episodes != 1)
        if self.kind == "corrections":
            return f"{self.steps:,} corrected steps in {self.episodes:,} episode{plural}"
        kind = "scripted demonstration" if self.kind == "scripted" else "demonstration"
        source = " from its loop" if self.kind == "loop" else ""
        return f"{self.episodes:,} {kind}{plural}{source} of {self.steps:,} steps in all"


def describe_given(given: Iterable[Assistance]) -> str:
    """Describe all help in words that are the same for two runs if they differ only in their seed."""

    def describe(one: Assistance) -> str:
        if one.kind == "corrections":
            return "corrections"
        if one.kind in ("scripted", "loop"):  # whose steps follow the seed
            return one.describe().rpartition(" of ")[0]
        return f"{one.describe()} ({one.digest[:8]}{(one.labels or '')[:4]})"

    return "; ".join(map(describe, given)) or "nothing but rewards"


class Origin(Struct, frozen=True):
    packages: dict[str, str] = field(default_factory=dict)  # the versions of mtsac and of the suites' packages
    code: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's modules
    given: tuple[Assistance, ...] = ()
    demonstrated_seeds: tuple[int, ...] = ()  # of the evaluation plans that have a start which was among the given

    @classmethod
    def of(cls, packages: Iterable[str], modules: Iterable[str]) -> "Origin":
        return cls({name: package_version(name) for name in packages}, {name: code_hash(name) for name in modules})

    def with_given(self, given: Iterable[Assistance]) -> "Origin":
        """Add help, or bring the counts of help that is listed already up to date."""
        return replace(self, given=tuple({(one.kind, one.digest): one for one in (*self.given, *given)}.values()))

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
