"""The shipped configs, installed as `mtsac.configs`."""
