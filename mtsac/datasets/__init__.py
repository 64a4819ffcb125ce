"""Episodes in files: reading the formats that people hold, and writing Minari's."""
