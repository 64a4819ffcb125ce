"""What a score depends on besides the weights: package versions, the user's code, and help such as demonstrations."""

from collections.abc import Iterable
from importlib import metadata
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from mtsac.extensions.code import MISSING, SCRIPT, code_hash, imported_libraries
from mtsac.machine import package_version
from mtsac.settings.schema import GIVEN

AssistanceKind = Literal["files", "scripted", "loop", "corrections", "teacher", "policy", "base", "edits"]


class Assistance(Struct, frozen=True, omit_defaults=True):
    """One source of help that a run has had besides its rewards.

    Demonstrations come from `files`, from `scripted` experts, or from a client's `loop`. `corrections` are a person's
    takeovers. A `teacher` labels the run's observations with actions, and a `policy` is what the run started from.
    A `base` is the frozen policy whose actions the run changes.
    `edits` are the run's own stored episodes that the user has dropped or relabelled.
    """

    kind: AssistanceKind
    episodes: int
    steps: int  # for a teacher or a policy: the steps that it was trained for
    digest: str  # a hash of the rows or the weights. For help from a client: the id of the first such episode.
    labels: str | None = None  # for files: a checksum of how each episode ended, and whether it succeeded
    # For edits, `digest` is the id of the run's first episode, and `labels` is a checksum of the edits.
    starts: str | None = None  # for files: the fingerprints of the first observations, separated by spaces
    name: str | None = None  # for a base, or a teacher that is no checkpoint: its callable, its file's name, or "given"

    def describe(self) -> str:
        """Describe this help, as in "5 demonstrations of 300 steps in all"."""
        if self.name:
            return "a base policy that the caller ran" if self.name == GIVEN else f"the {self.kind} {self.name}"
        if self.kind == "teacher":
            return f"a teacher of {self.steps:,} steps"
        if self.kind == "policy":
            return f"a starting policy of {self.steps:,} steps"
        if self.kind == "corrections":
            return f"{self.steps:,} corrected step{'s' * (self.steps != 1)} in {self._count_episodes_as('episode')}"
        if self.kind == "edits":
            return f"{self._count_episodes_as('stored episode')} dropped or relabelled"
        return f"{self._describe_demonstrations()} of {self.steps:,} steps in all"

    def describe_for_any_seed(self) -> str:
        """Describe this help without the counts that depend on the run's seed."""
        if self.kind == "corrections":
            return "corrections"
        if self.kind == "edits":
            return "dropped or relabelled episodes"
        if self.kind in ("scripted", "loop"):
            return self._describe_demonstrations()
        return f"{self.describe()} ({self.digest[:8]}{(self.labels or '')[:4]})" if self.digest else self.describe()

    def describe_with_hash(self) -> str:
        """Describe this help, with the hash that tells it from other help of its kind."""
        fingerprint = self.labels if self.kind == "edits" else self.digest[:12]
        return f"{self.describe()} ({fingerprint})" if fingerprint else self.describe()

    def _describe_demonstrations(self) -> str:
        text = self._count_episodes_as("scripted demonstration" if self.kind == "scripted" else "demonstration")
        return f"{text} from its loop" if self.kind == "loop" else text

    def _count_episodes_as(self, noun: str) -> str:
        return f"1 {noun}" if self.episodes == 1 else f"{self.episodes:,} {noun}s"


def describe_given(given: Iterable[Assistance]) -> str:
    """Describe all of a run's help. Two runs that differ only in their seed get the same text."""
    return "; ".join(assistance.describe_for_any_seed() for assistance in given) or "nothing but rewards"


class Origin(Struct, frozen=True):
    """The packages, code and help behind a run. Checkpoints store it, and workers compare it with the trainer's."""

    packages: dict[str, str] = field(default_factory=dict)  # the versions of mtsac and of the suites' packages
    code: dict[str, str] = field(default_factory=dict)  # the hash of each of the user's modules
    given: tuple[Assistance, ...] = ()
    demonstrated_seeds: tuple[int, ...] = ()  # the seeds of evaluation plans that share a start with a demonstration

    @classmethod
    def of(cls, packages: Iterable[str], modules: Iterable[str]) -> "Origin":
        """Look up the versions of these packages, and hash these modules."""
        return cls({name: package_version(name) for name in packages}, {name: code_hash(name) for name in modules})

    def with_given(self, given: Iterable[Assistance]) -> "Origin":
        """Return a copy with this help added. Help that is listed already gets the new counts."""
        latest = {(assistance.kind, assistance.digest): assistance for assistance in (*self.given, *given)}
        # Edits that have all been undone are no longer listed.
        return replace(self, given=tuple(entry for entry in latest.values() if entry.episodes or entry.kind != "edits"))

    def here(self) -> "Origin":
        """Return the origin of the same packages and modules, as this process finds them now."""
        hashes = {name: code_hash(name) for name in self.code}
        return Origin({name: package_version(name) for name in self.packages}, hashes)

    def changes(self) -> list[str]:
        """Describe each change since this origin was recorded that could alter a score.

        A new version of mtsac is not listed, because every release runs earlier policies exactly as they were.
        """
        packages = {name: version for name, version in self.packages.items() if name != "mtsac"}
        recorded = Origin(packages, self.code)
        return recorded.differences(recorded.here())

    def differences(self, other: "Origin", ours: str = "then", theirs: str = "now") -> list[str]:
        """Describe each module and package that differs in `other`. `ours` and `theirs` name the two sides."""
        return self.code_differences(other, ours, theirs) + [
            f"{name} is {other.packages.get(name)} {theirs}, and {version} {ours}"
            for name, version in self.packages.items()
            if other.packages.get(name) != version
        ]

    def code_differences(self, other: "Origin", ours: str = "then", theirs: str = "now") -> list[str]:
        """Describe each of the user's modules that differs in `other`, or is missing there."""
        descriptions = []
        for name, our_hash in self.code.items():
            if name == SCRIPT or other.code.get(name) == our_hash:  # each process has its own main script
                continue
            their_hash = other.code.get(name, MISSING)
            if their_hash == MISSING:
                descriptions.append(f"the module '{name}' is not found {theirs}")
            else:
                descriptions.append(f"the code of '{name}' differs ({their_hash} {theirs}, {our_hash} {ours})")
        return descriptions

    def library_versions(self) -> dict[str, str]:
        """Return the versions of the installed libraries that the user's modules import."""
        names = {name for module in self.code for name in imported_libraries(module)}
        distributions = metadata.packages_distributions() if names else {}
        return {package: package_version(package) for name in sorted(names) for package in distributions.get(name, ())}
