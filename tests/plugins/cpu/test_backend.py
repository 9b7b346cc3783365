"""What is particular to the cpu backend. The conformance suite covers the contract."""

import time
from contextlib import closing

import numpy as np
import pytest

import tokenplane as tp
from tests.support.unknown_values import wrongly_accepted
from tokenplane import kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.states import Recurrence
from tokenplane_cpu.native import ISAS, Program, usable_isas


def filled(device, data, **spec):
    buffer = device.allocate(tp.BufferSpec(shape=data.shape, dtype=spec.pop("dtype", data.dtype.name), **spec))
    device.write(buffer, data)
    return buffer


def one_token_batch(device, block):
    def indices(values, bounds):
        return filled(device, np.array(values, np.int32), purpose=tp.Purpose.INPUT, bounds=bounds)

    return kernels.PagedBatch(
        positions=indices([0], range(1)),
        starts=indices([0, 1], range(2)),
        table=indices([[block]], range(-1, 1)),
        use=tp.PageTableUse.DECODE,
    )


@pytest.mark.parametrize("isa", usable_isas()[1:])
def test_each_narrower_instruction_set_conforms_in_the_essential_tests(conform, isa):
    options = [f"--backend-option=isa={isa}", "--backend-option=threads=3"]
    report = conform("cpu", *options, "-m", "essential and not tensor_parallel", features=())
    assert {test["status"] for test in report["tests"]} == {"passed", "not_run"}
    assert isa in report["capabilities"]["device_name"]


@pytest.mark.slow
@pytest.mark.parametrize("isa", usable_isas()[1:])
def test_each_narrower_instruction_set_conforms(conform, isa):
    report = conform("cpu", f"--backend-option=isa={isa}", "--backend-option=threads=3", "--envelope=whole")
    assert isa in report["capabilities"]["device_name"]


def test_an_instruction_set_that_the_processor_lacks_is_refused():
    lacking = next(isa for isa in ISAS if isa not in usable_isas())
    with pytest.raises(tp.UnsupportedError, match=f"{lacking} .* portable"):
        tp.open_device("cpu", options={"isa": lacking})


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_widens_and_every_tie_rounds_as_in_numpy(isa, dtype):
    narrow = np.arange(1 << 16, dtype=np.uint16).view(tp.DTYPES[dtype])
    with tp.open_device("cpu", options={"isa": isa}, fallback=False) as device, np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        table = filled(device, narrow[None], purpose=tp.Purpose.EMBEDDING)
        out, ids = filled(device, wide[None] * 0), filled(device, np.zeros(1, np.int32), bounds=range(1))
        device.launch(kernels.Embedding(table=table, ids=ids, out=out))
        np.testing.assert_array_equal(device.read(out)[0], wide)

        ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, -65520, 1e30]))
        values = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])[None]
        blank = np.zeros((1, 1, 1, values.size))
        keys, stored = (filled(device, blank, dtype=dtype, purpose=tp.Purpose.PAGED_KV) for _ in range(2))
        new, batch = filled(device, values), one_token_batch(device, 0)
        device.launch(kernels.KVWrite(keys=new, values=new, key_cache=keys, value_cache=stored, batch=batch))
        expected = values[0].astype(narrow.dtype).astype(np.float32)
        np.testing.assert_array_equal(device.read(stored).ravel().astype(np.float32), expected)


def test_a_table_with_padding_where_a_block_belongs_touches_nothing():
    with tp.open_device("cpu", fallback=False) as device:
        keys, values = (
            filled(device, np.ones((1, 1, 16, 8), np.float16), purpose=tp.Purpose.PAGED_KV) for _ in range(2)
        )
        new, batch = filled(device, np.zeros((1, 8), np.float32)), one_token_batch(device, -1)
        device.launch(kernels.KVWrite(keys=new, values=new, key_cache=keys, value_cache=values, batch=batch))
        assert (device.read(keys) == 1).all()
        assert (device.read(values) == 1).all()


@pytest.mark.parametrize("isa", usable_isas())
@pytest.mark.parametrize(
    ("kind", "shape"), [("conv", (700, 4)), ("delta", (2, 24, 150, 1)), ("scan", (2, 90, 120, 1))], ids=str
)
def test_a_recurrence_has_the_same_bits_on_any_number_of_threads(isa, kind, shape):
    results = set()
    for threads in (1, 5):
        with closing(Claim("cpu", {"isa": isa, "threads": threads})) as claim:
            rig = Rig(claim, [0])
            kernel = Recurrence(rig, kind, shape, slots=1).run([(3, 19)]).kernel
            results.add(rig.contents(kernel.out)[:19].tobytes() + rig.contents(kernel.state).tobytes())
    assert len(results) == 1


def test_a_trace_replays_as_one_native_call(monkeypatch):
    with tp.open_device("cpu") as device:
        x = filled(device, np.ones((3, 5), np.float32))
        trace, calls, run = device.capture([kernels.Add(x=x, y=x, out=x)] * 10), [], Program.run
        monkeypatch.setattr(Program, "run", lambda program: calls.append(run(program)))
        monkeypatch.delattr(Program, "add")
        device.replay(trace)
        assert len(calls) == 1
        assert (device.read(x) == 1024).all()


@pytest.mark.parametrize("threads", [2, 7, 19])
def test_each_task_runs_exactly_once_whether_the_threads_spin_or_sleep(threads):
    with tp.open_device("cpu", threads=threads) as device:
        total, one = (filled(device, np.full((23, 8192), value, np.float32)) for value in (0, 1))
        trace = device.capture([kernels.Add(x=total, y=one, out=total)] * 100)
        for round in range(50):
            device.replay(trace)
            time.sleep(round % 5 / 1000)
        assert (device.read(total) == 5000).all()


def test_it_declines_a_value_that_it_does_not_know():
    with tp.open_device("cpu") as device:
        assert wrongly_accepted(device) == []
