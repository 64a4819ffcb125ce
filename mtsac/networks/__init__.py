"""The built-in network families, and the code that builds and checks a network of any family.

`perceptron.py` has the simplest families. A family's class attributes, such as `takes_settings` and `vectorisable`,
are explained in docs/guides/own-methods.md. The names of its tensors are stored in checkpoints, and must not change.
"""
