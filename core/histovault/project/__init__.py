"""The facade: one file for each group of verbs."""
