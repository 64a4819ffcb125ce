"""Print every setting that a new run would have, and where its value comes from. The tasks are made, and not trained.

Example: mtsac config --config mt10.yaml --set sac.n_step=3
"""

import json
import logging
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from mtsac.cli import common

log = logging.getLogger("mtsac.show_config")

_WIDEST_VALUE = 60  # characters in the table. The JSON has whole values.


def main() -> None:
    parser = common.parser("mtsac config", __doc__)
    parser.add_argument("--config", required=True, help="a YAML or JSON file, or the name of a shipped config")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; repeatable"
    )
    parser.add_argument("--json", action="store_true", help="print a mapping from each key to its value and source")
    arguments = parser.parse_args()
    common.use_one_thread()
    common.set_quiet()
    with common.reserved_stdout() as output:
        settings = explain(arguments.config, arguments.set)
        if arguments.json:
            common.print_json(settings, output)
        else:
            rows = [(key, _shorten(one["value"]), one["source"]) for key, one in settings.items()]
            common.print_result(tabulate(rows, ("setting", "value", "source"), "plain", disable_numparse=True), output)


def explain(source: str, overrides: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Resolve a config as a new run does, and map each dotted key to its value and its source."""
    from mtsac.agents.learner import fitted_replay, policy_spec
    from mtsac.config.defaults import layers_for, stated_settings
    from mtsac.config.loading import load_with_places
    from mtsac.config.settling import ONE_AT_A_TIME, settle_tried, try_tasks
    from mtsac.settings import keys
    from mtsac.settings.schema import OwnRecipe

    asked, places = load_with_places(source, overrides)
    given = keys.given(asked)
    if any(task.instances and not task.external for task in asked.tasks):
        log.warning("this command starts no hardware, so the values that follow the tasks may differ in the run")
        config, layers, adjusted = asked, layers_for(given | {"tasks": asked.tasks}, {}), {}
    else:
        settled = settle_tried(asked, tried := try_tasks(asked))
        spec = policy_spec(settled.config, settled.spaces)
        config = fitted_replay(settled.config, spec, is_default="sac.replay_size" not in stated_settings(asked))
        layers = layers_for(given | {"tasks": config.tasks}, tried.traits_for_defaults)
        adjusted = {"sac.replay_size": "the machine's memory"} if config.sac != settled.config.sac else {}
        if any(one.shares_state for one in settled.traits.values()):
            adjusted |= dict.fromkeys(ONE_AT_A_TIME, "a task whose instances share state")
    sources = {key: layer.source for layer in layers for key in layer.values}
    sources |= {key: places[key] for key in given} | adjusted
    values = keys.flatten(config) | ({"recipe": config.recipe.path} if isinstance(config.recipe, OwnRecipe) else {})
    return {key: {"value": value, "source": sources.get(key, "default")} for key, value in values.items()}


def _shorten(value: Any) -> str:
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict) and "name" in value[0]:
        value = [task["name"] for task in value]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _WIDEST_VALUE else text[: _WIDEST_VALUE - 3] + "..."
