"""L2 policy."""
