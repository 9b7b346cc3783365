"""The tests: one folder for each family of hooks, and one for whole models."""
