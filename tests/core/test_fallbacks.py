"""Splitting a fused kernel, and falling back."""

import numpy as np
import pytest

import tokenplane as tp
from tests.support.fake_backends import Adder, Minimal, Recorder, Spy, indices, paged_batch, put
from tokenplane import PageTableUse, Purpose, hookimpl, kernels


def add_and_norm(device):
    x, y = put(device, [[1.0, 3.0]]), put(device, [[2.0, -6.0]])
    norm = kernels.RmsNorm(x=x, weight=put(device, [2.0, 5.0], Purpose.CONSTANT), eps=0, out=put(device, [[0.0, 0.0]]))
    return kernels.AddRmsNorm(add=kernels.Add(x=x, y=y, out=x), norm=norm)


def test_a_fused_kernel_is_split_and_its_declined_part_is_counted_and_reported_once(caplog):
    with tp.open_device(Adder) as device:
        fused = add_and_norm(device)
        device.launch(fused)
        assert device.read(fused.norm.out).tolist() == [[2, -5]]
        assert device.backend.offered == ["AddRmsNorm", "Add", "RmsNorm"]
        device.launch(fused)
        assert device.fallbacks == {"RmsNorm": 2}
        assert (device.supports(fused), device.supports(fused.add)) == (False, True)
    assert caplog.messages == ["Adder does not support this RmsNorm kernel (dense): falling back to reference"]


def test_with_fallback_off_no_part_runs():
    with tp.open_device(Adder, fallback=False) as device:
        fused = add_and_norm(device)
        for use in (device.launch, lambda kernel: device.capture([kernel])):
            with pytest.raises(tp.UnsupportedError, match=r"RmsNorm.*fallback is off"):
                use(fused)
        assert device.read(fused.add.x).tolist() == [[1, 3]]


def test_a_weight_crosses_once_until_it_is_rewritten():
    spy = Spy()
    with tp.open_device(Minimal, extensions=[spy]) as device:
        weight = put(device, [[1.0, 2.0]], Purpose.WEIGHT)
        linear = kernels.Linear(x=put(device, [[3.0, 4.0]]), weight=weight, out=put(device, [[0.0]]))
        for _ in range(3):
            device.launch(linear)
        assert spy.of("read").count((weight, 0, 1)) == 1
        for change in (
            lambda: device.write(weight, [[0.0, 1.0]]),
            lambda: device.copy(put(device, [[1.0, 0.0]]), weight),
        ):
            change()
            device.launch(linear)
            assert device.read(linear.out) == device.read(weight) @ [3, 4]


@pytest.mark.parametrize(("positions", "moved"), [([4, 5, -1, 0, 9], [(7, 9)]), ([-1] * 5, [])])
def test_only_the_slots_of_live_sequences_move(positions, moved):
    spy = Spy()
    with tp.open_device(Minimal, extensions=[spy]) as device:
        expected = np.arange(40.0).reshape(20, 1, 2)
        state = put(device, expected, Purpose.CONV_STATE)
        batch = kernels.StateBatch(
            positions=indices(device, positions, range(-1, 10)),
            starts=indices(device, [0, 2, 3, 4, 5], range(6)),
            slots=indices(device, [8, 15, 7, -1], range(-1, 20)),
        )
        x, out = put(device, [[50.0], [51], [52], [53], [54]]), put(device, np.zeros((5, 1)))
        weight = put(device, [[1.0, 2.0]], Purpose.CONSTANT)
        spy.calls.clear()
        device.launch(kernels.CausalConv(x=x, weight=weight, state=state, batch=batch, out=out))
        assert [(start, stop) for buffer, start, stop in spy.of("write") if buffer is state] == moved
        assert [(start, stop) for buffer, start, stop in spy.of("read") if buffer is state] == (moved or [(0, 1)])
        if moved:
            expected[7:9, 0] = [0, 53], [50, 51]
            assert device.read(out)[[0, 1, 3], 0].tolist() == [17 + 100, 50 + 102, 106]
        assert (device.read(state) == expected).all()


def test_only_the_touched_pages_move():
    spy = Spy()
    with tp.open_device(Minimal, extensions=[spy]) as device:
        numbered = np.arange(50.0).repeat(2).reshape(50, 1, 2, 1)
        pages = {
            "key_cache": put(device, numbered * 0, Purpose.PAGED_KV),
            "value_cache": put(device, numbered, Purpose.PAGED_KV),
        }
        pages["batch"] = paged_batch(
            device, [7, -1], [0, 1, 2], [[40, 9, 20, 21, 0], [0] * 5], PageTableUse.DECODE, 50, 2
        )
        x, out = put(device, [[33.0], [np.nan]]), put(device, [[0.0], [0.0]])

        def moved(kernel):
            spy.calls.clear()
            device.launch(kernel)
            return [(name, *rows) for name, buffer, *rows in spy.calls if buffer is pages["value_cache"]]

        assert moved(kernels.KVWrite(keys=out, values=x, **pages)) == [("read", 21, 22), ("write", 21, 22)]
        attention = kernels.PagedAttention(queries=x, out=out, scale=1, window=5, **pages)
        assert moved(attention) == [("read", 9, 10), ("read", 20, 22)]
        assert device.read(out)[0] == pytest.approx((9 + 20 + 20 + 21 + 33) / 5)
        device.write(pages["batch"].table, [[40, -1, 20, 21, 0]])
        with pytest.raises(tp.InvalidInputError, match="holds padding"):
            device.launch(attention)


def test_a_draw_that_falls_back_keeps_the_counts_that_it_does_not_change():
    with tp.open_device(Adder) as device:
        counts, out = indices(device, [[1, 2, 3], [0, 0, 0]], None), put(device, [9, 9], dtype="int32")
        draw = kernels.Sample(
            x=put(device, [[1.0, 2.0, 1.5], [0.0, 0.0, 5.0]]),
            settings=put(device, [[0, 1, 0, 1, 0, 2]] * 2),  # Greedy, with a frequency penalty of 2.
            top_k=indices(device, [0, 0], range(4)),
            keys=indices(device, [[0, 0]] * 2, None),
            counters=indices(device, [0, 0], None),
            counts=counts,
            count_rows=indices(device, [1, -1], range(-1, 2)),
            out=out,
        )
        scores = kernels.LogProbabilities(
            x=draw.x,
            tokens=out,
            wanted=indices(device, [0, 0], range(1)),
            out=put(device, [[0.0]] * 2),
            columns=put(device, [[0]] * 2, dtype="int32"),
        )
        trace = device.capture([draw, scores])
        for token in (1, 2, 0):
            device.replay(trace)
            assert device.read(out).tolist() == device.read(scores.columns)[:, 0].tolist() == [token, 2]
        assert device.read(counts).tolist() == [[1, 2, 3], [2, 2, 2]]
        assert device.read(scores.out)[1] == pytest.approx(5 - np.log(2 + np.exp(5)))
        assert (device.fallbacks, device.backend.offered) == ({"Sample": 3, "LogProbabilities": 3}, [])


def test_a_scatter_that_falls_back_keeps_the_other_elements_and_the_bounds():
    with tp.open_device(Adder) as device:
        table = indices(device, [[1, 2, 3], [4, 5, 6]], range(-1, 10))
        updates, source = (
            indices(device, [[4, 0], [0, 1], [-1, 0], [2, 2]], None),
            put(device, [9, 10, -1], dtype="int32"),
        )
        device.launch(kernels.Scatter(out=table, updates=updates, source=source))
        assert device.read(table).tolist() == [[1, 2, -1], [4, 9, 6]]
        assert (device.fallbacks, device.backend.offered) == ({"Scatter": 1}, [])


def test_a_fallback_splits_a_trace_and_scratch_crosses_it():
    spy = Spy()
    with tp.open_device(Recorder, extensions=[spy]) as device:
        x, out = put(device, [[3.0]]), put(device, [[0.0]])
        a, b, c = (device.allocate(tp.BufferSpec(shape=(1, 1), scratch=True)) for _ in range(3))
        step = [
            kernels.Add(x=x, y=x, out=a),
            kernels.Add(x=a, y=x, out=b),
            kernels.Multiply(x=b, y=b, out=c),
            kernels.Add(x=c, y=x, out=out),
        ]
        with device.capture(step) as trace:
            assert [(part.inputs, part.outputs) for (part,) in spy.of("capture_trace")] == [
                ((x,), (b,)),
                ((c, x), (out,)),
            ]
            device.write(x, [[2.0]])
            device.replay(trace)
            assert device.read(out) == 6 * 6 + 2
        assert spy.names().count("release_trace") == 2


def test_a_failed_capture_releases_its_earlier_parts():
    class Cramped(Recorder):
        @hookimpl
        def capture_trace(self, step):
            if len(step.kernels) > 1:
                raise tp.OutOfMemoryError("the trace region is full")
            return [step]

    spy = Spy()
    with tp.open_device(Cramped, extensions=[spy]) as device:
        fused = add_and_norm(device)
        with pytest.raises(tp.OutOfMemoryError):
            device.capture([fused, fused.add, fused.add])
        assert spy.names().count("release_trace") == 1


def test_an_undeclared_format_lives_on_the_fallback_backend():
    format = tp.QuantFormat(bits=4, group_size=2)
    with tp.open_device(Adder) as device:
        table = device.allocate(tp.BufferSpec(shape=(2, 2), purpose=Purpose.EMBEDDING, quantization=format))
        device.write(
            table, tp.QuantizedArray(format=format, values=np.int8([[1, 2], [-8, 7]]), scales=np.float16([[1], [0.5]]))
        )
        out = put(device, [[0.0, 0.0]])
        device.launch(kernels.Embedding(table=table, ids=indices(device, [1], range(2)), out=out))
        assert (device.read(out).tolist(), device.backend.offered) == ([[-4, 3.5]], [])


def test_an_extension_sees_each_buffer_and_each_fallback():
    seen = []

    class Watcher:
        @hookimpl
        def buffer_allocated(self, buffer):
            seen.append(buffer.shape)

        @hookimpl(wrapper=True)
        def launch_fallback(self, kernel):
            yield
            seen.append(kernel.out.device.read(kernel.out).tolist())

    with tp.open_device(Minimal, extensions=[Watcher()]) as device:
        x = put(device, [[3.0]])
        device.launch(kernels.Multiply(x=x, y=x, out=x))
    assert seen == [(1, 1), [[9]]]
