"""All the families together, under the engine."""
