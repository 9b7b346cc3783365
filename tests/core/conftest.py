import pytest

from tokenplane import catalogue, versions


def forget_needs():
    versions._look_up.cache_clear()
    versions._remembered.clear()


@pytest.fixture
def added_in_2(monkeypatch):
    """Moves a class, a field or some values from version 1 to version 2, to try additions of every kind."""
    added = {version: {kind: dict(own) for kind, own in new.items()} for version, new in catalogue.ADDED_IN.items()}
    first, second = added[1], added[2]
    monkeypatch.setattr(catalogue, "ADDED_IN", added)

    def move(kind, field=None, values=()):
        if field is None:
            second[kind] = first.pop(kind)
        elif not values:
            second.setdefault(kind, {})[field] = first[kind].pop(field)
        else:
            allowed = second.setdefault(kind, {})[field] = first[kind][field]
            first[kind][field] = lambda value: allowed(value) and value not in values
        forget_needs()

    forget_needs()
    yield move
    forget_needs()
