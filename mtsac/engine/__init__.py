"""Runs a pure function of tensors: eagerly, compiled, or on a GPU. It knows no algorithm."""
