"""A target of the project's own, and whether the figures meet it. Targets are listed apart from the tables."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

_MOST_SHOWN = 4
"""With more cases than this, only those that miss are named."""


class Goal(NamedTuple):
    title: str
    cases: Mapping[str, str]
    """The figure of each case."""
    missed: list[str]
    """The cases that miss the target."""


def at_least(title: str, target: float, cases: Mapping[str, float], form: str = ".2f") -> Goal:
    missed = [case for case, value in cases.items() if not value >= target]
    return Goal(f"{title}, {target:{form}} or more", _formatted(cases, form), missed)


def at_most(title: str, target: float, cases: Mapping[str, float], form: str = ".2f") -> Goal:
    missed = [case for case, value in cases.items() if not value <= target]
    return Goal(f"{title}, {target:{form}} or less", _formatted(cases, form), missed)


def goal_list(goals: Iterable[Goal]) -> str:
    """Format a line for each goal."""
    return "\n".join(_line(goal) for goal in goals)


def _formatted(cases: Mapping[str, float], form: str) -> dict[str, str]:
    return {case: f"{value:{form}}" for case, value in cases.items()}


def _line(goal: Goal) -> str:
    if not goal.cases:
        return f"- Not measured: {goal.title}"
    verdict = "**Missed**" if goal.missed else "Met"
    if len(goal.cases) <= _MOST_SHOWN:
        return f"- {verdict}: {goal.title}: {_figures(goal, goal.cases)}"
    if not goal.missed:
        return f"- {verdict}: {goal.title}: all {len(goal.cases)} cases"
    return f"- {verdict}: {goal.title}: {len(goal.missed)} of {len(goal.cases)} cases, {_figures(goal, goal.missed)}"


def _figures(goal: Goal, cases: Iterable[str]) -> str:
    return "; ".join(f"{case} {goal.cases[case]}".strip() for case in cases)
