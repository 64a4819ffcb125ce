"""From a sweep's arguments to its runs. Every config is checked before the first one starts."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtsac.config.document import parse_document, read_document
from mtsac.config.loading import keys_set_by, load_config
from mtsac.errors import InputError
from mtsac.settings import privacy
from mtsac.settings.experiment import BUDGET
from mtsac.settings.schema import ENDLESS, Config
from mtsac.store.files import file_name

log = logging.getLogger(__name__)

Choice = tuple[str, tuple[str, ...]]  # a name, and its KEY=VALUE overrides


_STEPS, _MINUTES, _STOP_AT = BUDGET
_NOT_A_RACE = {_STOP_AT: "null", "eval.averaged_updates": 0}  # a curve's last point is never an average


@dataclass(frozen=True)
class Trial:
    name: str
    folder: Path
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
    methods = [(choices, [text for _, texts in choices for text in texts]) for choices in itertools.product(*axes)]
    budget, trials = _one_budget(source, common, methods[0][1]), dict[Path, Trial]()
    for seeding, (choices, overrides) in itertools.product(seedings, methods):
        config = load_config(source, [*common, *budget, *overrides, *seeding])
        # A variant has set the label already.
        names = [*filter(None, [config.log.label]), *(name for name, _ in choices[bool(variants) :])]
        method = ", ".join(names) or Path(source).stem
        same_points = {"eval.score_all": True} if "eval.score_all" in config.defaults else {}
        config = load_config(config, {"log.label": method} | same_points)
        folders = [file_name(name) for name, _ in choices] or [file_name(Path(source).stem)]
        if (folder := out.joinpath(*folders, f"seed-{config.seed}")) in trials:
            raise InputError(f"'{method}' with seed {config.seed} is in the sweep twice. Give each value once.")
        trials[folder] = Trial(f"{method}, seed {config.seed}", folder, config)
    return list(trials.values())


def _one_budget(source: str, common: Sequence[str], first: Sequence[str]) -> list[str]:
    """Steps or minutes, and never whichever ends first: under that, a costlier method would get fewer steps."""
    try:
        train = load_config(source, common).train
    except InputError:  # it is whole only with a method's settings
        train = load_config(source, [*common, *first]).train
    given = {key for text in common for key in keys_set_by(text)}
    if {_STEPS, _MINUTES} <= given and train.max_minutes and train.total_steps < ENDLESS:
        raise InputError(f"a sweep has one budget for all methods. Set '{_STEPS}' or '{_MINUTES}', and not both.")
    by_time = train.max_minutes and (_MINUTES in given or train.total_steps >= ENDLESS)
    log.info(
        f"the budget of a run is {f'{train.max_minutes:g} minutes' if by_time else f'{train.total_steps:,} steps'}"
    )
    budget = [f"{_STEPS}={ENDLESS}"] if by_time else [f"{_STEPS}={train.total_steps}", f"{_MINUTES}=null"]
    return budget + [f"{key}={value}" for key, value in _NOT_A_RACE.items() if key not in given]


def _values(text: str) -> Iterator[Choice]:
    key, _, listed = (part.strip() for part in text.partition("="))
    values = parse_document(f"[{listed}]".encode(errors="surrogateescape"), f"--vary {text[:80]}").value
    if not values:
        raise InputError(f"--vary {text}: expected KEY=A,B, as in sac.n_step=1,3.")
    if key == "seed":
        raise InputError("give seeds with --seeds, not with --vary.")
    for index, value in enumerate(values):
        shown = privacy.scrub(value, key.rpartition(".")[2])
        name = f"{key}={shown if isinstance(shown, str) else json.dumps(shown)}"
        yield name + f" {index + 1}" * (shown != value), _overrides({key: value})


def _overrides(settings: dict[str, Any]) -> tuple[str, ...]:
    texts = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    given = {key for text in texts for key in keys_set_by(text)}
    # A budget that is varied on purpose takes the place of the sweep's.
    other = [f"{_MINUTES}=null"] * (_STEPS in given) + [f"{_STEPS}={ENDLESS}"] * bool(settings.get(_MINUTES))
    return *other, *texts


def _variants(file: Path) -> Iterator[Choice]:
    document = read_document(file)
    if not isinstance(document.value, dict) or not document.value:
        raise InputError(f"{file}: expected a line for each method, as in 'mine: {{sac.objective: \"mine:Loss\"}}'.")
    for name, settings in document.value.items():
        if not isinstance(settings, dict | None):
            raise InputError(f"{document.place(name)}: '{name}' must map to settings, or to {{}} for none.")
        yield name, _overrides({"log.label": name, **(settings or {})})
