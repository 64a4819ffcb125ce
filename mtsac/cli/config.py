"""Print every setting that a new run would have, and where its value comes from.

The command makes the tasks, because some defaults depend on them. It trains nothing.

Example: mtsac config --config mt10.yaml --set sac.n_step=3
"""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from mtsac.cli import common

log = logging.getLogger(__name__)

_WIDEST_VALUE = 60  # in characters. The table shortens longer values, and --json does not.


def main() -> None:
    parser = common.parser("mtsac config", __doc__)
    parser.add_argument("--config", required=True, help="a YAML or JSON file, or the name of a shipped config")
    common.add_set_option(parser)
    parser.add_argument("--json", action="store_true", help="print a mapping from each key to its value and source")
    arguments = parser.parse_args()
    common.use_one_thread()
    common.set_quiet()
    with common.reserved_stdout() as output:
        settings = explain(arguments.config, arguments.set)
        if arguments.json:
            common.print_json(settings, output)
        else:
            rows = [(key, _shorten(setting["value"]), setting["source"]) for key, setting in settings.items()]
            common.print_result(tabulate(rows, ("setting", "value", "source"), "plain", disable_numparse=True), output)


def explain(source: str, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Resolve a config as a new run does, and map each dotted key to its value and its source."""
    from mtsac.agents.learner import fitted_replay, policy_spec
    from mtsac.config.defaults import has_default_replay_size, layers_for, stated_settings, with_history_of
    from mtsac.config.loading import load_with_places
    from mtsac.config.settling import ONE_AT_A_TIME, settle_tried, try_tasks
    from mtsac.settings import keys
    from mtsac.settings.schema import OwnRecipe
    from mtsac.store.checkpoint import read_checkpoint

    asked, places = load_with_places(source, overrides)
    given = keys.given(asked)
    adjusted: dict[str, str] = {}  # the sources of the values that a run changes after it has applied the layers
    if asked.train.init_from and "policy.history" not in stated_settings(asked):
        asked = with_history_of(read_checkpoint(Path(asked.train.init_from)).snapshot.spec, asked)
        adjusted["policy.history"] = "the checkpoint in train.init_from"
    if any(task.instances and not task.external for task in asked.tasks):
        log.warning("this command starts no hardware, so the values that follow the tasks may differ in the run")
        config, traits = asked, {}
    else:
        tried = try_tasks(asked)
        traits = tried.traits_for_defaults
        settled = settle_tried(asked, tried)
        spec = policy_spec(settled.config, settled.spaces)
        config = fitted_replay(settled.config, spec, has_default_replay_size(asked))
        if config.sac.replay_size != settled.config.sac.replay_size:
            adjusted["sac.replay_size"] = "the machine's memory"
        if any(task.shares_state for task in config.tasks):
            adjusted |= dict.fromkeys(ONE_AT_A_TIME, "a task whose instances share state")
    layers = layers_for(given | {"tasks": config.tasks}, traits)
    sources = {key: layer.source for layer in layers for key in layer.values}
    sources |= {key: places[key] for key in given} | adjusted
    values = keys.flatten(config)
    if isinstance(config.recipe, OwnRecipe):
        values["recipe"] = config.recipe.path
    return {key: {"value": value, "source": sources.get(key, "default")} for key, value in values.items()}


def _shorten(value: Any) -> str:
    """Format a value for the table. Tasks are shown by name."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict) and "name" in value[0]:
        value = [task["name"] for task in value]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."
