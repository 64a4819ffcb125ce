"""The settings that earlier releases had: what to tell a user who sets one, and how to upgrade a stored config."""

from typing import Any

from mtsac.settings.schema import EARLIER_SIZES

# The sizes of the family `soft_modules`, with the defaults that they had as settings of the section `network`.
_SIZES = {"module_layers": 2, "modules": 2, "module_width": 256, "router_hidden": [256, 256]}

# By dotted key: the rest of a sentence that starts with the key.
UPGRADE_STEPS = {
    **{f"network.{name}": f"has moved. Write it as 'network.kwargs.{name}'." for name in _SIZES},
    "train.publish_every": (
        "is no longer a setting. Remove it. Collectors get new weights every 20 updates, or after each update of A3C."
    ),
    "workers.turn_steps": (
        "is no longer a setting. Remove it. If two instances of a task disturb each other, so that its episodes must "
        "not pause, give the task 'shares_state: true'."
    ),
    "sac.rescale_extremes": (
        "is no longer a setting. Remove it. Features that vary little are standardised too, except on Meta-World."
    ),
}


def is_earlier_run_config(sections: Any) -> bool:
    """Return whether these plain values are the config.yaml of an earlier release's run, which lists every setting."""
    if not isinstance(sections, dict):
        return False
    network, train = sections.get("network"), sections.get("train")
    if not (isinstance(network, dict) and isinstance(train, dict)):
        return False
    return {*_SIZES, "kwargs"} <= network.keys() and "publish_every" in train


def upgrade_sections(sections: dict[str, Any]) -> None:
    """Take the removed settings out of a stored config, which is given as plain values nested by section."""
    upgrade_network(sections.get("network", {}))
    for key in UPGRADE_STEPS:
        section, name = key.split(".")
        if isinstance(sections.get(section), dict):
            sections[section].pop(name, None)


def upgrade_network(network: dict[str, Any]) -> None:
    """Move the soft-module sizes of a stored section `network` into the kwargs of each network that took them."""
    stored = {name: network.pop(name) for name in _SIZES if name in network}
    sizes = {name: value for name, value in stored.items() if value != _SIZES[name]}
    if not sizes:
        return
    family = network.get("family", "")
    families = {"kwargs": family}
    if network.get("critic_family") or network.get("critic_kwargs") is not None:
        families["critic_kwargs"] = network.get("critic_family") or family
    for field, name in families.items():
        kwargs = network.get(field) or {}
        if name == "soft_modules":
            network[field] = sizes | kwargs
        elif ":" in name:  # only the user's class can say whether it took the sizes, and it must not be imported here
            network[field] = {EARLIER_SIZES: sizes} | kwargs
