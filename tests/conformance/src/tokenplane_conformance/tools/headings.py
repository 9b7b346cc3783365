"""How the tools' output names a device."""

from tokenplane import Capabilities


def where_it_ran(capabilities: Capabilities) -> str:
    """Such as "hardware", or "mock with 2 chips"."""
    if capabilities.tensor_parallel_size == 1:
        return capabilities.ran_on
    return f"{capabilities.ran_on} with {capabilities.tensor_parallel_size} chips"
