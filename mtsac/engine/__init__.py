"""Runs an update, which is a pure function of tensors: eagerly, compiled for the CPU, or as a CUDA graph.

Nothing here knows an algorithm. `placement.py` chooses among the engines of `engines.py`, and is the place to start.
"""
