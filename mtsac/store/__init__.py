"""The run folder, its file formats and its logs."""
