"""Lean stepping for Meta-World: the same observations and rewards as the stock package, in less time.

This package holds all use of Meta-World's private API.
"""

from mtsac.envs.metaworld.lean.goal_sets import goal_marks, goals, reset_to
from mtsac.envs.metaworld.lean.sawyer import build, expert

# The versions that tests/test_lean_parity.py has passed on. With any other version, the stock classes are used.
COVERED_VERSIONS = {"metaworld": "3.1.2", "mujoco": "3.3.0"}

__all__ = ["COVERED_VERSIONS", "build", "expert", "goal_marks", "goals", "reset_to"]
