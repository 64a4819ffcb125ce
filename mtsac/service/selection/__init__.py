"""Which version earned which score, and the files that follow from it."""
