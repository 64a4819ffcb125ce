"""Turns what a user wrote into a checked `Config`.

A config is resolved in two steps:

1. `loading.load_config` reads the YAML (`document`), gives each value its type (`parsing`), fills in the defaults
   (`defaults`), and refuses settings that contradict each other (`conflicts`) or have no effect (`idle`).
2. `settling.settle` makes the tasks. It then computes the defaults that depend on them, such as the discount.

A run that is started again keeps its stored settings (`resuming`).
"""
