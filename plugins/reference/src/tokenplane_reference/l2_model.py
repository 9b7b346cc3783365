"""An account of L2 policies against a modelled capacity. There is no real cache behind it."""

from tokenplane import L2Grant, L2Policy, L2State


class L2Model:
    """A window and a set-aside, each with a cap of its own. The innermost policy decides both."""

    def __init__(self, capacity_bytes: int, max_window_bytes: int) -> None:
        self._capacity = capacity_bytes
        self._max_window = max_window_bytes
        self._grants = [L2Grant()]

    def apply(self, policy: L2Policy) -> L2Grant:
        window = min(policy.nbytes, self._max_window)
        set_aside = min(window if policy.set_aside_bytes is None else policy.set_aside_bytes, self._capacity)
        grant = L2Grant()
        if window and set_aside:
            ratio = min(1.0, set_aside / window) if policy.hit_ratio == "auto" else policy.hit_ratio
            grant = L2Grant(window_bytes=window, set_aside_bytes=set_aside, hit_ratio=ratio)
        self._grants.append(grant)
        return grant

    def restore(self) -> None:
        self._grants.pop()

    def state(self) -> L2State:
        grant = self._grants[-1]
        return L2State(
            capacity_bytes=self._capacity,
            set_aside_bytes=grant.set_aside_bytes,
            window_bytes=grant.window_bytes,
            hit_ratio=grant.hit_ratio,
        )
