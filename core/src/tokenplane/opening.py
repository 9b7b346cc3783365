"""Turns a backend's name into an open `Device`."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from tokenplane import checks, discovery, versions
from tokenplane.backend import Backend, check_backend, check_hooks, make_options
from tokenplane.device import Device
from tokenplane.errors import InvalidInputError, PluginError, TokenplaneError, UnsupportedError
from tokenplane.host import require_address_space


def open_device(
    backend: str | type[Backend] = "auto",
    *,
    options: Mapping[str, Any] | None = None,
    threads: int | None = None,
    tensor_parallel_size: int | None = None,
    fallback: bool = True,
    extensions: Sequence[object] = (),
) -> Device:
    """Open "auto", a name, "name:index", or device 0 of a `Backend` class that need not be installed.

    `threads` is the backend's option of that name, if it has one. So is `tensor_parallel_size`, the chips to open as
    one device, but a backend without it refuses more than 1. With `fallback=False` a kernel that the backend declines
    is an error. An extension is an object with hooks, or an installed one's name, as "NAME=TEXT" if it takes an
    argument.
    """
    require_address_space()
    name, index, plugin = _choose(backend)
    checks.require(options is None or isinstance(options, Mapping), f"backend options are a dict, not {options!r}")
    given = dict(options or {})
    for keyword, count in (("threads", threads), ("tensor_parallel_size", tensor_parallel_size)):
        is_valid = count is None or (checks.is_integer(count) and count > 0)
        checks.require(is_valid, f"{keyword} must be 1 or more, not {count!r}")
    _add_option(given, plugin, "threads", threads)
    if _opens_several_chips(plugin):
        _add_option(given, plugin, "tensor_parallel_size", tensor_parallel_size)
    elif tensor_parallel_size not in (None, 1):
        raise UnsupportedError(
            f"tensor_parallel_size {tensor_parallel_size} is not supported by {name}, which opens one chip: "
            "leave it out"
        )
    checks.require(isinstance(extensions, list | tuple), f"extensions must be a list, not {extensions!r}")
    loaded = [discovery.load_extension(item) if isinstance(item, str) else item for item in extensions]
    for extension in loaded:
        try:
            versions.check_version(versions.version_of(extension))
            check_hooks(type(extension))
        except PluginError as error:
            raise PluginError(f"extension {type(extension).__name__} is broken: {error}") from None
    device = Device(name, _claim(name, plugin, index, given), loaded, _open_host if fallback else None)
    if tensor_parallel_size not in (None, opened := device.capabilities.tensor_parallel_size):
        device.close()
        raise PluginError(f"{name} was asked for a tensor_parallel_size of {tensor_parallel_size}, and has {opened}")
    return device


def _add_option(given: dict[str, Any], plugin: type[Backend], name: str, count: int | None) -> None:
    """Pass a keyword of `open_device` on to a backend that has an option of that name."""
    if count is not None and name in attrs.fields_dict(plugin.Options) and given.setdefault(name, count) != count:
        raise InvalidInputError(f"{name} is given twice, as {count} and {given[name]}: give it once")


def _opens_several_chips(plugin: type[Backend]) -> bool:
    """To a plugin of version 1, an option of that name means something of its own."""
    return "tensor_parallel_size" in attrs.fields_dict(plugin.Options) and versions.version_of(plugin) > 1


def _choose(backend: str | type[Backend]) -> tuple[str, int, type[Backend]]:
    if not isinstance(backend, str):
        name = getattr(backend, "__name__", repr(backend))
        try:
            return name, 0, check_backend(backend)
        except PluginError as error:
            raise PluginError(f"backend {name} is broken: {error}") from None
    name, colon, index = backend.partition(":")
    checks.require(not colon or index.isdecimal(), f"backend {backend!r} must be NAME or NAME:INDEX")
    info = discovery.find_backend(name)
    if int(index or 0) >= info.devices or info.backend is None:
        raise PluginError(f"there is no device {backend}: {info.name} has {info.devices}, numbered from 0")
    return info.name, int(index or 0), info.backend


def _claim(name: str, plugin: type[Backend], index: int, options: Mapping[str, Any]) -> Backend:
    try:
        return plugin(index, make_options(name, plugin, options))
    except TokenplaneError:
        raise
    except Exception as error:
        raise PluginError(f"opening {name}:{index} raised {type(error).__name__}: {error}") from error


def _open_host() -> Device:
    name, plugin = discovery.find_fallback()
    return Device(name, _claim(name, plugin, 0, {}), (), None)
