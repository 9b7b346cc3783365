"""The list of broken backends, each with the tests that must catch it."""

from tests.support.sound_backends import Plain

BROKEN = {}
"""By name: the class, and the selector of the tests of which one must fail."""
RULES = {}
"""By name: how the rule that it breaks must begin."""


def caught_by(selector, rule=""):
    def register(backend):
        BROKEN[backend.__name__] = (backend, selector)
        RULES[backend.__name__] = rule
        return backend

    return register


def wrong(kind, selector, feature=None, base=Plain, **declared):
    """Makes a backend from a function that runs one kind of kernel, wrongly."""

    def make(function):
        def compute(self, kernel):
            if isinstance(kernel, kind) and feature in (None, kernel.feature):
                return function(kernel)
            return base.compute(self, kernel)

        members = {"compute": compute, "declared": base.declared | declared}
        return caught_by(selector)(type(function.__name__, (base,), members))

    return make
