"""The settings of a run, its recipes, and how defaults are resolved."""
