"""The trainer process, which decides what the workers do, when the learner updates, and what gets saved.

Start reading at `start.py`, and then `stages.py`. Nothing here depends on a particular benchmark or loss.
"""
