"""Model configurations, and models that only emit kernels."""
