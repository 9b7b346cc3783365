"""Which of a device's plugins a hook call reaches: those that know its arguments, and core's own."""

import functools
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import pluggy

from tokenplane.backend import Backend, check_hooks, new_manager, register
from tokenplane.defaults import Defaults, Relauncher
from tokenplane.versions import Need, need_of, version_of

log = logging.getLogger("tokenplane")

_EVERY_STEP = ("write", "read", "launch")
"""The hooks whose cost counts, since each step calls them."""


def shortcut(hook: pluggy.HookCaller, *, silent: object = None) -> Callable[..., Any]:
    """The hook's one implementation, if it can be called in the hook's place. Otherwise the hook itself.

    That saves a third of the Python in a step on a CPU. A `silent` plugin is known to answer None and do nothing.
    """
    found = [one for one in hook.get_hookimpls() if one.plugin is not silent]
    if len(found) != 1 or found[0].wrapper or found[0].hookwrapper:
        return hook
    assert hook.spec is not None
    # pluggy passes arguments by position, and only those that are taken. Core passes them all, by name.
    parameters = inspect.signature(found[0].function, follow_wrapped=False).parameters.values()
    by_name = {parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD}
    return found[0].function if by_name == set(hook.spec.argnames) else hook


@attrs.frozen(eq=False)
class Audience:
    """Some of a device's plugins. Hooks that come in pairs, such as `allocate` and `free`, go to the same audience."""

    hooks: pluggy.HookRelay
    has_backend: bool
    extension_claims: pluggy.HookCaller | None
    """The `supports` hook of its extensions alone, if it has any."""
    left_out: tuple[object, ...]


class Audiences:
    """Each audience has a pluggy manager of its own, so a hook call costs the same whoever is left out."""

    def __init__(
        self,
        manager: pluggy.PluginManager,
        backend: Backend,
        extensions: Sequence[object],
        fallback: object,
        relauncher: Relauncher,
    ) -> None:
        """Register everyone with `manager`."""
        self._backend = backend
        self._extensions = extensions
        self._fallback = fallback
        self._relauncher = relauncher
        self._reported: set[tuple[int, Need]] = set()
        self._everyone = self._gather(manager, version=1)
        self._by_size = {0: self._everyone}  # By how many are left out: the oldest always go first.

    def of(self, *arguments: object) -> Audience:
        """The plugins that may be shown these arguments of a hook."""
        return self.knowing(need_of(arguments))

    def knowing(self, need: Need) -> Audience:
        """The plugins of that version or a later one. For each of the others, the log says once what it misses."""
        if need.version == 1:
            return self._everyone
        left_out = self._older_than(need.version)
        for plugin in left_out:
            if (id(plugin), need) not in self._reported:
                self._reported.add((id(plugin), need))
                name = type(plugin).__name__
                log.warning("%s, of contract version %d, is not shown %s", name, version_of(plugin), need)
        if len(left_out) not in self._by_size:
            self._by_size[len(left_out)] = self._gather(new_manager(), need.version)
        return self._by_size[len(left_out)]

    def misses_an_answer(self, audience: Audience, hook: str) -> bool:
        """Whether a plugin that is left out of `audience` implements that hook."""
        implementations = getattr(self._everyone.hooks, hook).get_hookimpls()
        return any(found.plugin is plugin for found in implementations for plugin in audience.left_out)

    @functools.cached_property
    def unaware_of_packing(self) -> list[object]:
        """The extensions that implement `write` and not `adopt_packed`, so would miss an adopted buffer's contents."""
        unaware = []
        for extension in self._extensions:
            hooks = check_hooks(type(extension))
            if "write" in hooks and "adopt_packed" not in hooks:
                unaware.append(extension)
        return unaware

    def _older_than(self, version: int) -> tuple[object, ...]:
        return tuple(plugin for plugin in (self._backend, *self._extensions) if version_of(plugin) < version)

    def _gather(self, manager: pluggy.PluginManager, version: int) -> Audience:
        backends = [self._backend] if version_of(self._backend) >= version else []
        extensions = [extension for extension in self._extensions if version_of(extension) >= version]
        others = [Defaults(manager.hook), self._fallback, *backends, self._relauncher]
        for plugin in (*others, *extensions):  # The last is asked first.
            register(manager, plugin)
        for name in _EVERY_STEP:
            setattr(manager.hook, name, shortcut(getattr(manager.hook, name)))
        claims = manager.subset_hook_caller("supports", others) if extensions else None
        return Audience(manager.hook, bool(backends), claims, self._older_than(version))
