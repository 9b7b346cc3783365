"""The envelope leaves out nothing that a kernel has: no axis of a buffer, no index, no count and no optional field.

The parts are found by walking the kernels themselves, so a new kernel or field is held to this at once.
"""

import functools
from contextlib import closing, contextmanager

import attrs
import pytest

import tokenplane as tp
from tests.support.conformance_runs import SMALL, WHOLE, failures, run_suite
from tests.support.sound_backends import Plain, held
from tokenplane import kernels
from tokenplane_conformance.envelope import buffers
from tokenplane_conformance.envelope.catalogue import subjects_of
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig

KINDS = [*kernels.BASIC, *kernels.FUSED]
FIXED_AXES = {(kernels.Sample, "settings", 1), (kernels.Sample, "keys", 1), (kernels.Scatter, "updates", 1)}
"""The kernel's checks allow these only one size."""
each_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)


def fields_of(value, path=""):
    """Each field at any depth, by its path. The members of a tuple share one."""
    for name in attrs.fields_dict(type(value)):
        member = getattr(value, name)
        yield f"{path}{name}", member
        for part in member if isinstance(member, tuple) else [member]:
            if isinstance(part, tp.Buffer):
                if part is not member:
                    yield f"{path}{name}", part
            elif attrs.has(type(part)):
                yield from fields_of(part, f"{path}{name}.")


def measures(kernel):
    """(path, what is measured, its size). That is an axis by its number, an index's "values", or a "count"."""
    for path, member in fields_of(kernel):
        if isinstance(member, tp.Buffer):
            if not path.endswith("live"):  # It always has one element.
                sizes = enumerate(member.shape)
                yield from ((path, axis, size) for axis, size in sizes if (type(kernel), path, axis) not in FIXED_AXES)
            if member.spec.bounds:
                yield path, "values", int(held(member).max()) + 1
        elif isinstance(member, tuple):
            yield path, "count", len(member)
        elif member is None:
            yield path, "unset", 0
        elif tp.checks.is_integer(member):
            yield path, "count", member


def sizes_of(subject, dimension, envelope):
    with closing(Claim(Plain, {"memory_bytes": 80 << 30})) as claim:
        rig = Rig(claim, [0])
        shape = subject.usual_shape(rig.capabilities)
        if dimension:
            span = subject.dimensions[dimension].range
            shape = shape.with_sizes(**{dimension: span.small if envelope.is_small else span.top(rig.capabilities)})
        found = {}
        for path, what, size in measures(subject.attempt.stage(rig, shape).kernel):
            found[path, what] = max(size, found.get((path, what), 0))
        return found


@functools.cache
def growth(kind, envelope):
    """For each measure: its usual size, and then (size, subject, dimension) for each test that enlarges it."""
    usual, grown = {}, {}
    for subject in subjects_of(kind):
        own = sizes_of(subject, None, envelope)
        usual |= own
        for dimension in subject.swept:
            for measure, size in sizes_of(subject, dimension, envelope).items():
                if size > max(4, own.get(measure, 0)):
                    grown.setdefault(measure, []).append((size, subject.name, dimension))
    return usual, grown


def left_out(kind):
    usual, grown = growth(kind, SMALL)
    enlarged = {path for path, _ in grown}
    parameters = {field.name for field in attrs.fields(kind) if "float" in str(field.type)}  # These are no sizes.
    parameters.add("clamp")  # It holds only floats.
    return sorted(
        f"{path} ({what})"
        for path, what in usual
        if (path not in enlarged | parameters if what == "unset" else (path, what) not in grown)
    )


@each_kind
def test_each_part_of_a_kernel_grows_with_some_dimension(kind):
    assert left_out(kind) == []


def test_a_kernel_with_no_envelope_is_an_error():
    class Softcap(kernels.RowKernel):
        pass

    with pytest.raises(LookupError, match="Softcap has no envelope"):
        subjects_of(Softcap)


def test_a_dimension_that_is_left_out_is_noticed(monkeypatch):
    (subject,) = subjects_of(kernels.TopK)
    monkeypatch.setitem(globals(), "subjects_of", lambda _: [attrs.evolve(subject, swept=["rows", "vocabulary"])])
    monkeypatch.setitem(globals(), "growth", growth.__wrapped__)
    assert left_out(kernels.TopK) == ["out (1)", "probabilities (1)"]


def test_each_purpose_has_its_axes():
    assert buffers.AXES.keys() == set(tp.Purpose)


@contextmanager
def blind_past(buffer, what, edge):
    """While a kernel runs: an index wraps at `edge`; or what lies past it on an axis is neither read nor written."""
    array = held(buffer)
    part = array if what == "values" else array[(slice(None),) * what + (slice(edge, None),)]
    before = part.copy()
    if what == "values":
        part[part >= edge] -= edge
    else:
        part[...] = buffer.spec.bounds.start if buffer.spec.bounds else 0
    buffer.handle._widened = None
    yield
    part[...] = before
    buffer.handle._widened = None


def blind_backend(kind, path, what, edge):
    class Blind(Plain):
        declared = {"kv_dtypes": tp.FLOAT_DTYPES}  # noqa: RUF012  (`blind_past` needs a cache that is one array)

        def compute(self, kernel):
            found = [member for name, member in fields_of(kernel) if name == path and isinstance(member, tp.Buffer)]
            if type(kernel) is not kind or not found:
                return super().compute(kernel)
            with blind_past(max(found, key=lambda buffer: buffer.spec.nbytes), what, edge):
                return super().compute(kernel)

    return Blind


def is_failed_by_name(backend, subject, dimension, envelope):
    test_id = f"envelope/test_kernels.py::test_across_each_edge[{subject}-{dimension}]"
    report = run_suite(backend, test_id, envelope=envelope)
    return f"dimension: {dimension} of {subject} is " in failures(report).get(test_id, "")


@each_kind
@pytest.mark.parametrize("envelope", [SMALL, pytest.param(WHOLE, marks=pytest.mark.slow)], ids=["small", "whole"])
def test_a_backend_that_is_blind_past_the_last_edge_of_any_axis_or_index_is_failed(kind, envelope):
    missed = []
    for (path, what), tests in growth(kind, envelope)[1].items():
        # Saving what lies past an edge of a far offset would take gigabytes, so broken_indices.py has those.
        tests = sorted((test for test in tests if test[2] not in ("offset", "bytes")), reverse=True)
        edge = 1 << (tests[0][0] - 1).bit_length() - 1
        backend = blind_backend(kind, path, what, edge)
        caught = (is_failed_by_name(backend, *test, envelope) for size, *test in tests if size > edge)
        if what != "count" and not any(caught):
            missed.append(f"{path} ({what}) past {edge}")
    assert not missed, "\n".join(missed)
