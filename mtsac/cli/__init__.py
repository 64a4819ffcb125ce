"""The commands, one in each file. `common.py` has what they share."""
