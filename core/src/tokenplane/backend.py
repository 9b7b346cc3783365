"""The class that a backend's entry point names, and the checks that it must pass."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import pluggy

from tokenplane import hookspecs, versions
from tokenplane.errors import InvalidInputError, PluginError


@attrs.frozen(kw_only=True)
class Probe:
    """What `Backend.probe` found."""

    devices: int = 1
    """How many devices could be opened."""
    reason: str = ""
    """With no device, the cause and the remedy."""


@attrs.frozen
class _NoOptions:
    pass


class Backend:
    """One open device. Subclass it, add hooks, and name it in the entry-point group `tokenplane.backends`."""

    contract_version: ClassVar[int]
    """The version that the plugin was written for, as a literal number. It is shown nothing newer."""
    priority: ClassVar[int] = 0
    """`backend="auto"` takes the highest that is usable, then goes by name. The reference has 1, a tuned
    CPU backend 10, and an accelerator 100. With 0 it is only used when asked for, or if it is alone."""
    cluster_resource: ClassVar[str | None] = None
    """Ray's name for one of its devices, which a replica is given and sees as device 0. None: it uses the host."""
    runs_fallbacks: ClassVar[bool] = False
    """It works in host memory and may run the kernels that another backend declines."""
    Options: ClassVar[type[Any]] = _NoOptions
    """An attrs class whose fields are the options that it takes. `threads` and `tensor_parallel_size`, if it has
    them, come from `LLM`'s keywords of those names."""

    def __init__(self, index: int, options: Any) -> None:
        """Claim device `index`. `options` is an instance of `Options`."""

    @classmethod
    def probe(cls) -> Probe:
        """Look for devices without claiming any."""
        return Probe()


def check_backend(backend: object) -> type[Backend]:
    """Refuse a backend that is of another contract version, or whose hooks are incomplete or malformed."""
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise PluginError(f"{backend!r} is not a subclass of tokenplane.Backend")
    versions.check_version(getattr(backend, "contract_version", None))
    if not attrs.has(backend.Options):
        raise PluginError("its Options is not an attrs class")
    hooks = check_hooks(backend)
    missing = [name for name in hookspecs.REQUIRED if name not in hooks]
    missing += [name for group in hookspecs.TOGETHER if hooks & set(group) for name in group if name not in hooks]
    if missing:
        raise PluginError(f"it lacks the hooks {', '.join(missing)}")
    return backend


def check_hooks(plugin: type) -> set[str]:
    """The hooks that a class implements. Refuses the mistakes that pluggy would pass over in silence."""
    manager = new_manager()
    found = set()
    for name, method in inspect.getmembers(plugin, inspect.isfunction):
        marked = manager.parse_hookimpl_opts(plugin, name)
        hook = (marked and marked.get("specname")) or name
        caller = getattr(manager.hook, hook, None) if not hook.startswith("_") else None
        if marked is None:
            if caller is not None and hookspecs.ADDED_IN.get(hook, 1) <= versions.version_of(plugin):
                raise PluginError(f"its method {name} is named like a hook: mark it with @hookimpl, or rename it")
            continue
        if caller is None:
            raise PluginError(f"it implements {hook}, which is not a hook")
        for parameter in inspect.signature(method).parameters.values():
            if parameter.name != "self" and parameter.name not in caller.spec.argnames:
                raise PluginError(f"its hook {hook} takes {parameter.name}, which is not in {caller.spec.argnames}")
            if parameter.default is not parameter.empty or parameter.kind is parameter.KEYWORD_ONLY:
                raise PluginError(f"its hook {hook} gives {parameter.name} a default or makes it keyword-only")
        found.add(hook)
    return found


def make_options(name: str, backend: type[Backend], given: Mapping[str, Any]) -> Any:
    """The backend's `Options`, filled from `given`."""
    known = attrs.fields_dict(backend.Options)
    for key in given:
        if key not in known:
            raise InvalidInputError(f"{name} has no option {key!r}: it takes {', '.join(known) or 'none'}")
    try:
        return backend.Options(**given)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"bad option for {name}: {error}") from error


def register(manager: pluggy.PluginManager, plugin: object) -> None:
    try:
        manager.register(plugin)
    except (pluggy.PluginValidationError, ValueError) as error:
        raise PluginError(f"{type(plugin).__name__} cannot be registered: {error}") from error


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("tokenplane")
    manager.add_hookspecs(hookspecs)
    return manager
