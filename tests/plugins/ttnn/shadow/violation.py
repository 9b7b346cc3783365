"""How the shadow refuses what a chip would get wrong without a word."""


class Violation(AssertionError):
    """A rule that ttnn does not check. It is no `RuntimeError`, so that nothing takes it for one of ttnn's."""


def require(condition, rule):
    if not condition:
        raise Violation(rule)
