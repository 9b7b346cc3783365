"""The reference backend: the definition, in plain NumPy, of what each hook and kernel does."""

from tokenplane_reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
