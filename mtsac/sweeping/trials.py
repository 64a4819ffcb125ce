"""From a sweep's arguments to its runs. Every config is checked before the first one starts."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mtsac.config.document import parse_document, read_document
from mtsac.config.loading import load_config
from mtsac.core import keys
from mtsac.core.settings import Config
from mtsac.errors import InputError
from mtsac.store.files import file_name

Choice = tuple[str, list[str]]  # a name, and its KEY=VALUE overrides


@dataclass(frozen=True)
class Trial:
    name: str
    folder: Path
    source: str
    overrides: list[str]
    config: Config

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")


def plan_trials(
    source: str,
    seeds: Sequence[int] | None,
    vary: Sequence[str],
    variants: Path | None,
    common: Sequence[str],
    out: Path,
) -> list[Trial]:
    """Seed by seed, so that a sweep that is cut short still has every method."""
    axes = ([list(_variants(variants))] if variants else []) + [list(_values(text)) for text in vary]
    seedings = [[f"seed={seed}"] for seed in dict.fromkeys(seeds)] if seeds else [[]]
    trials: dict[Path, Trial] = {}
    for seeding, choices in itertools.product(seedings, itertools.product(*axes)):
        method = " ".join(name for name, _ in choices) or Path(source).stem
        overrides = [
            *common,
            *(text for _, texts in choices for text in texts),
            *seeding,
        ]
        config = load_config(source, overrides)
        if "eval.score_all" in keys.defaulted(config):  # so that all seeds have the same points
            config = load_config(source, overrides := [*overrides, "eval.score_all=true"])
        folder = out.joinpath(*[file_name(name) for name, _ in choices] or [file_name(method)]) / f"seed-{config.seed}"
        if folder in trials:
            raise InputError(f"'{method}' with seed {config.seed} is in the sweep twice. Give each value once.")
        trials[folder] = Trial(f"{method}, seed {config.seed}", folder, source, overrides, config)
    return list(trials.values())


def _values(text: str) -> Iterator[Choice]:
    key, _, listed = (part.strip() for part in text.partition("="))
    values = parse_document(f"[{listed}]".encode(errors="surrogateescape"), f"--vary {text[:80]}").value
    if not values:
        raise InputError(f"--vary {text}: expected KEY=A,B, as in sac.n_step=1,3.")
    if key == "seed":
        raise InputError("give seeds with --seeds, not with --vary.")
    for value in values:
        yield f"{key}={value if isinstance(value, str) else json.dumps(value)}", [f"{key}={json.dumps(value)}"]


def _variants(file: Path) -> Iterator[Choice]:
    document = read_document(file)
    if not isinstance(document.value, dict) or not document.value:
        raise InputError(f"{file}: expected a line for each method, as in 'mine: {{sac.objective: \"mine:Loss\"}}'.")
    for name, settings in document.value.items():
        if not isinstance(settings, dict | None):
            raise InputError(f"{document.place(name)}: '{name}' must map to settings, or to {{}} for none.")
        yield name, [f"{key}={json.dumps(value)}" for key, value in {"log.label": name, **(settings or {})}.items()]
