"""The subjects of the envelope, in the order of core's catalogue. Whatever core has and this lacks is an error."""

from collections.abc import Mapping
from typing import Any

import pytest

import tokenplane as tp
from tokenplane import kernels
from tokenplane_conformance.envelope import (
    adapters,
    buffers,
    encoder,
    experts,
    models,
    paged_kernels,
    projections,
    row_kernels,
    state_kernels,
    tables,
    token_kernels,
    traces,
)
from tokenplane_conformance.envelope.subject import Subject

_KERNEL_SUBJECTS = [
    subject
    for module in (row_kernels, projections, paged_kernels, adapters, state_kernels, experts, token_kernels, encoder)
    for subject in module.SUBJECTS
]


def subjects_of(kind: type[kernels.Kernel]) -> list[Subject]:
    """A kernel's forms. Each is named KERNEL or KERNEL_FORM."""
    found = [subject for subject in _KERNEL_SUBJECTS if subject.name.partition("_")[0] == kind.__name__]
    if not found:
        raise LookupError(f"the kernel {kind.__name__} has no envelope: give it a subject in {__package__}")
    return found


def _by_name(*subjects: Subject) -> dict[str, Subject]:
    return {subject.name: subject for subject in subjects}


KERNELS = _by_name(*(subject for kind in (*kernels.BASIC, *kernels.FUSED) for subject in subjects_of(kind)))
BUFFERS = _by_name(*map(buffers.purpose_subject, tp.Purpose), *buffers.SUBJECTS)
TABLES = _by_name(*map(tables.table_subject, tp.PageTableUse))
TRACES = _by_name(*traces.SUBJECTS)
MODELS = _by_name(*models.SUBJECTS)


def each_dimension(subjects: Mapping[str, Subject]) -> Any:
    """Repeats a test for each `subject` and `dimension`, in the subject's feature set."""
    cases = [
        pytest.param(name, dimension, marks=getattr(pytest.mark, subject.feature))
        for name, subject in subjects.items()
        for dimension in subject.swept
    ]
    return pytest.mark.parametrize(("subject", "dimension"), cases)


def each_subject(subjects: Mapping[str, Subject]) -> Any:
    cases = [pytest.param(name, marks=getattr(pytest.mark, subject.feature)) for name, subject in subjects.items()]
    return pytest.mark.parametrize("subject", cases)
