"""Expands a sweep's arguments into trials. A trial is one method with one seed, and becomes one run.

Every trial's config is loaded and checked here, before the first run starts.
"""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mtsac.config.document import parse_document, read_document
from mtsac.config.loading import keys_set_by, load_config
from mtsac.errors import InputError
from mtsac.settings import privacy
from mtsac.settings.experiment import BUDGET
from mtsac.settings.schema import ENDLESS, Config
from mtsac.store.files import file_name

log = logging.getLogger(__name__)

_STEPS, _MINUTES, _STOP_AT = BUDGET
# Unless the user sets these, no run stops early, and the last point of a curve is not scored on averaged weights.
_FOR_COMPARABLE_CURVES = {_STOP_AT: "null", "eval.averaged_updates": 0}


@dataclass(frozen=True)
class Trial:
    """One run of a sweep."""

    name: str
    folder: Path
    config: Config

    @property
    def log(self) -> Path:
        """The file beside the run's folder that gets the output of its command."""
        return self.folder.with_suffix(".log")


class _Choice(NamedTuple):
    """One variant of --variants, or one value of a --vary. A method is a combination of such choices."""

    name: str
    overrides: tuple[str, ...]  # as KEY=VALUE


def plan_trials(
    source: str,
    seeds: Sequence[int] | None,
    vary: Sequence[str],
    variants: Path | None,
    common: Sequence[str],
    out: Path,
) -> list[Trial]:
    """List the trials for the config `source` and the command's --seeds, --vary, --variants, --set and --out.

    All methods get the first seed before any gets the second, so that a sweep that is cut short has every method.
    """
    axes = [list(_read_variants(variants))] if variants else []
    axes += [list(_parse_vary(text)) for text in vary]
    methods = list(itertools.product(*axes))
    seed_overrides = [[f"seed={seed}"] for seed in dict.fromkeys(seeds)] if seeds else [[]]
    budget = _shared_budget(source, common, _overrides_of(methods[0]))
    config_name = Path(source).stem

    trials: dict[Path, Trial] = {}
    for seed_override, choices in itertools.product(seed_overrides, methods):
        config = load_config(source, [*common, *budget, *_overrides_of(choices), *seed_override])
        names = [config.log.label] if config.log.label else []
        names += [choice.name for choice in (choices[1:] if variants else choices)]  # a variant's name is the label
        label = ", ".join(names) or config_name

        additions: dict[str, Any] = {"log.label": label}
        if "eval.score_all" in config.defaults:
            additions["eval.score_all"] = True  # so that all curves have their points at the same steps
        config = load_config(config, additions)

        method_folders = [file_name(choice.name) for choice in choices] or [file_name(config_name)]
        folder = out.joinpath(*method_folders, f"seed-{config.seed}")
        if folder in trials:
            raise InputError(f"'{label}' with seed {config.seed} is in the sweep twice. Give each value once.")
        trials[folder] = Trial(f"{label}, seed {config.seed}", folder, config)
    return list(trials.values())


def _overrides_of(choices: Sequence[_Choice]) -> list[str]:
    return [override for choice in choices for override in choice.overrides]


def _shared_budget(source: str, common: Sequence[str], first_method: Sequence[str]) -> list[str]:
    """Return overrides that give every method the same budget, in steps or in minutes.

    A budget of both would end at whichever comes first, and so give a slower method fewer steps.
    """
    try:
        train = load_config(source, common).train
    except InputError:  # the config is complete only with a method's settings
        train = load_config(source, [*common, *first_method]).train
    given = {key for text in common for key in keys_set_by(text)}
    if {_STEPS, _MINUTES} <= given and train.max_minutes and train.total_steps < ENDLESS:
        raise InputError(f"a sweep has one budget for all methods. Set '{_STEPS}' or '{_MINUTES}', and not both.")

    if train.max_minutes and (_MINUTES in given or train.total_steps >= ENDLESS):
        log.info(f"the budget of a run is {train.max_minutes:g} minutes")
        budget = [f"{_STEPS}={ENDLESS}"]
    else:
        log.info(f"the budget of a run is {train.total_steps:,} steps")
        budget = [f"{_STEPS}={train.total_steps}", f"{_MINUTES}=null"]
    return budget + [f"{key}={value}" for key, value in _FOR_COMPARABLE_CURVES.items() if key not in given]


def _parse_vary(text: str) -> Iterator[_Choice]:
    """Yield a choice for each value in a text such as "sac.n_step=1,3"."""
    key, _, listed = (piece.strip() for piece in text.partition("="))
    values = parse_document(f"[{listed}]".encode(errors="surrogateescape"), f"--vary {text[:80]}").value
    if not values:
        raise InputError(f"--vary {text}: expected KEY=A,B, as in sac.n_step=1,3.")
    if key == "seed":
        raise InputError("give seeds with --seeds, not with --vary.")
    for number, value in enumerate(values, 1):
        shown = privacy.scrub(value, key.rpartition(".")[2])
        name = f"{key}={shown if isinstance(shown, str) else json.dumps(shown)}"
        if shown != value:  # withheld secrets all look the same
            name += f" {number}"
        yield _Choice(name, _as_overrides({key: value}))


def _read_variants(file: Path) -> Iterator[_Choice]:
    document = read_document(file)
    if not isinstance(document.value, dict) or not document.value:
        raise InputError(f"{file}: expected a line for each method, as in 'mine: {{sac.objective: \"mine:Loss\"}}'.")
    for name, settings in document.value.items():
        if not isinstance(settings, dict | None):
            raise InputError(f"{document.place(name)}: '{name}' must map to settings, or to {{}} for none.")
        yield _Choice(name, _as_overrides({"log.label": name, **(settings or {})}))


def _as_overrides(settings: dict[str, Any]) -> tuple[str, ...]:
    """Write settings as KEY=VALUE. If they set a budget, that budget replaces the sweep's."""
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    lifted_limits = []
    if any(_STEPS in keys_set_by(text) for text in overrides):
        lifted_limits.append(f"{_MINUTES}=null")
    if settings.get(_MINUTES):
        lifted_limits.append(f"{_STEPS}={ENDLESS}")
    return *lifted_limits, *overrides
