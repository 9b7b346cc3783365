"""Everything about the cuda backend that only a GPU can tell. `run` installs and starts it."""
