"""Under a simulated version 2, a plugin of version 1 is shown nothing newer, and every result is still right."""

import functools

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.core.test_fallbacks import add_and_norm
from tests.support.fake_backends import Adder, Minimal, Recorder, paged_batch, put
from tokenplane import PageTableUse, Purpose, catalogue, hookimpl, hookspecs, kernels
from tokenplane_reference import ReferenceBackend

FORMAT = tp.QuantFormat(bits=4, group_size=2, zero_points=True)
GEOMETRY = tp.PageGeometry(block_size=2, model_max_sequence_length=4, physical_num_blocks=3, max_prefill_chunk_size=1)


class Old(ReferenceBackend):
    """A whole backend of version 1."""

    contract_version = 1
    runs_fallbacks = False


class Watcher:
    """An extension that states no version. It wraps every hook, and keeps each call's name and first argument."""

    def __init__(self):
        self.calls = []
        for name, spec in vars(hookspecs).items():
            if hasattr(spec, "tokenplane_spec"):
                setattr(self, name, self._watching(spec))

    def _watching(self, spec):
        @hookimpl(wrapper=True)
        @functools.wraps(spec)
        def wrapper(*arguments):
            self.calls.append((spec.__name__, arguments[0] if arguments else None))
            return (yield)

        return wrapper

    def names(self):
        return [name for name, _ in self.calls]

    def of(self, hook):
        return [argument for name, argument in self.calls if name == hook]


class NewWatcher(Watcher):
    contract_version = 2


@pytest.mark.parametrize(
    ("newer", "offered"),
    [
        ((kernels.AddRmsNorm,), ["Add", "RmsNorm"]),
        ((kernels.RmsNorm,), ["Add"]),
        ((kernels.RmsNorm, "eps"), ["Add"]),
        ((kernels.RmsNorm, "eps", [0]), ["Add"]),  # A widened range.
        ((Purpose, "value", ["constant"]), ["Add"]),
        ((tp.BufferSpec, "shape", [(2,)]), ["Add"]),
        ((kernels.RmsNorm, "live"), ["AddRmsNorm", "Add", "RmsNorm"]),  # It is at its default.
        ((tp.BufferSpec, "dtype", ["bfloat16"]), ["AddRmsNorm", "Add", "RmsNorm"]),  # It is not used.
    ],
    ids=str,
)
def test_an_older_backend_works_and_is_offered_nothing_newer(added_in_2, newer, offered):
    added_in_2(*newer)
    with tp.open_device(Adder) as device:
        fused = add_and_norm(device)
        device.launch(fused)
        assert device.backend.offered == offered
        assert device.read(fused.norm.out).tolist() == [[2, -5]]


@pytest.mark.parametrize(
    ("backend", "extensions", "version"),
    [
        (ReferenceBackend, [], 2),
        (ReferenceBackend, [NewWatcher], 2),
        (ReferenceBackend, [NewWatcher, Watcher], 1),
        (Old, [NewWatcher], 1),
    ],
)
def test_a_device_has_the_contract_version_of_its_oldest_plugin(backend, extensions, version):
    with tp.open_device(backend, extensions=[extension() for extension in extensions]) as device:
        assert device.contract_version == version


def activation(device, function="relu2"):
    return kernels.Activation(x=put(device, [[-1.0, 3.0]]), function=function, out=put(device, [[0.0, 0.0]]))


def test_a_new_activation_falls_back_and_that_is_logged_once(added_in_2, caplog):
    added_in_2(kernels.Activation, "function", ["relu2"])
    with tp.open_device(Old) as device:
        new = activation(device)
        for kernel in (new, attrs.evolve(new), activation(device, "relu")):
            device.launch(kernel)
        assert (device.read(new.out).tolist(), device.fallbacks) == ([[0, 9]], {"Activation": 2})
    assert caplog.messages == [
        "Old, of contract version 1, is not shown Activation.function 'relu2', which came with contract version 2",
        "Old does not support this Activation kernel (dense): falling back to reference",
    ]


def test_a_fallback_backend_that_is_too_old_is_named_before_anything_runs(added_in_2, monkeypatch):
    added_in_2(kernels.Activation, "function", ["relu2"])
    monkeypatch.setattr(ReferenceBackend, "contract_version", 1)
    with tp.open_device(Old) as device, pytest.raises(tp.UnsupportedError, match="reference, does not know Activ"):
        device.capture([activation(device)])


def test_what_has_no_entry_is_shown_to_no_one():
    @attrs.frozen(kw_only=True)
    class Capped(kernels.Activation):
        cap: float = 1.0

    watcher = Watcher()
    with tp.open_device("reference", extensions=[watcher]) as device:
        known = activation(device)
        with attrs.validators.disabled():
            seventh = attrs.evolve(known, function="tanh")
        for kernel, named in ((seventh, "function 'tanh'"), (Capped(**attrs.asdict(known, recurse=False)), "Capped")):
            with pytest.raises(tp.UnsupportedError, match=f"{named}.*which no version of the contract has"):
                device.launch(kernel)
    assert not {"supports", "launch", "launch_fallback"} & set(watcher.names())


def test_an_entry_may_name_a_property_that_tells_a_new_case(added_in_2, monkeypatch):
    monkeypatch.setattr(kernels.Activation, "is_in_place", property(lambda k: k.x is k.out), raising=False)
    catalogue.ADDED_IN[2][kernels.Activation] = {"is_in_place": catalogue.one_of(True)}
    with tp.open_device(Old) as device:
        kernel = activation(device)
        assert (device.supports(kernel), device.supports(attrs.evolve(kernel, out=kernel.x))) == (True, False)


# Extensions


@pytest.mark.parametrize(("version", "named"), [(99, "written for contract version 99"), ("1", "states no contract")])
def test_an_extension_of_an_unknown_version_is_refused_by_name(version, named):
    extension = type("Early", (), {"contract_version": version})()
    with pytest.raises(tp.PluginError, match=f"extension Early is broken: it .*{named}"):
        tp.open_device(Minimal, extensions=[extension])


@pytest.mark.parametrize(("backend", "hook"), [("reference", "launch"), (Old, "launch_fallback")])
def test_only_a_new_extension_sees_a_new_kernel_run(added_in_2, backend, hook, caplog):
    added_in_2(kernels.Activation, "function", ["relu2"])
    old, new = Watcher(), NewWatcher()
    with tp.open_device(backend, extensions=[old, new]) as device:
        newer, older = activation(device), activation(device, "relu")
        device.launch(newer)
        device.launch(older)
        assert device.read(newer.out).tolist() == [[0, 9]]
    assert newer in new.of(hook)
    assert {argument for _, argument in old.calls if isinstance(argument, kernels.Kernel)} == {older}
    assert "Watcher, of contract version 1, is not shown Activation.function" in caplog.text


def test_an_old_extension_that_takes_every_kernel_takes_no_new_one(added_in_2):
    class Greedy:
        @hookimpl
        def supports(self):
            return True

        @hookimpl
        def launch(self):
            return True

    added_in_2(kernels.Activation, "function", ["relu2"])
    with tp.open_device("reference", extensions=[Greedy()]) as device:
        newer, older = activation(device), activation(device, "relu")
        device.replay(device.capture([newer, older]))
        assert (device.read(newer.out).tolist(), device.read(older.out).tolist()) == ([[0, 9]], [[0, 0]])


# Buffers


def test_an_old_extension_sees_no_part_of_a_new_buffers_life(added_in_2):
    added_in_2(Purpose, "value", ["constant"])
    old, new = Watcher(), NewWatcher()
    with tp.open_device("reference", extensions=[old, new]) as device:
        old.calls.clear()
        with put(device, [1.0, 2.0], Purpose.CONSTANT) as newer:
            device.wait(device.copy(newer, newer, source_start=1))
            with device.l2_policy(tp.L2Policy(buffer=newer)):
                assert device.read(newer).tolist() == [2, 2]
        assert old.calls == []
    life = ["allocate", "buffer_allocated", "write", "copy", "apply_l2_policy", "read", "restore_l2_policy", "free"]
    assert new.names()[2:-1] == life


def test_in_a_copy_from_a_new_buffer_an_old_extension_sees_the_side_that_it_knows(added_in_2):
    added_in_2(Purpose, "value", ["constant"])
    old = Watcher()
    with tp.open_device("reference", extensions=[old]) as device:
        source, target = put(device, [1.0], Purpose.CONSTANT), put(device, [0.0])
        old.calls.clear()
        device.copy(source, target, stream=0)
        assert old.calls == [("write", target)]
        assert device.read(target) == 1


def test_an_event_is_awaited_only_by_those_who_saw_its_copy(added_in_2):
    class Streaming:
        contract_version = 2

        @hookimpl
        def copy(self):
            return "event"

    added_in_2(Purpose, "value", ["constant"])
    old, new = Watcher(), NewWatcher()
    with tp.open_device("reference", extensions=[Streaming(), new, old]) as device:
        event = device.copy(*(put(device, [1.0], Purpose.CONSTANT) for _ in range(2)), stream=0)
        device.is_done(event)
        device.wait(event)
    assert (new.of("event_done"), new.of("wait_event")) == (["event"], ["event"])
    assert old.names() == ["capabilities", "device_opened", "close_device"]


def quantized_table(device):
    table = device.allocate(tp.BufferSpec(shape=(1, 2), purpose=Purpose.EMBEDDING, quantization=FORMAT))
    data = tp.QuantizedArray(format=FORMAT, values=np.int8([[1, 3]]), scales=np.float16([[2]]), zeros=np.int8([[1]]))
    return table, data


class Quantizing(Old):
    @hookimpl
    def capabilities(self):
        return tp.Capabilities(weight_formats=(FORMAT,))


@pytest.mark.parametrize("newer", [("bits", [4]), ("zero_points",)], ids=str)
def test_a_new_format_lives_on_the_fallback_backend(added_in_2, newer):
    added_in_2(tp.QuantFormat, *newer)
    with tp.open_device(Quantizing) as device:
        table, data = quantized_table(device)
        device.write(table, data)
        assert (table.device.name, device.read_quantized(table).dequantize().tolist()) == ("reference", [[0, 4]])


def test_data_that_is_newer_than_its_buffer_is_refused_and_not_stored_in_part(added_in_2):
    added_in_2(tp.QuantizedArray, "zeros")
    with tp.open_device(Quantizing) as device, pytest.raises(tp.UnsupportedError, match=r"QuantizedArray\.zeros"):
        device.write(*quantized_table(device))


# Traces and L2 policy


def test_a_step_with_a_new_kernel_is_hidden_from_capture_to_release(added_in_2):
    added_in_2(kernels.Activation, "function", ["relu2"])
    old, new = Watcher(), NewWatcher()
    with tp.open_device("reference", extensions=[old, new]) as device:
        kernel = activation(device)
        with device.capture([kernel]) as trace:
            device.replay(trace)
        assert device.read(kernel.out).tolist() == [[0, 9]]
    assert [name for name in new.names() if "trace" in name] == ["capture_trace", "replay_trace", "release_trace"]
    assert [name for name in old.names() if "trace" in name] == []


def test_core_launches_a_new_kind_of_step_again_on_the_old_backend(added_in_2, caplog):
    added_in_2(tp.Step, "outputs")
    new = NewWatcher()
    with tp.open_device(Recorder, extensions=[new], fallback=False) as device:
        x = put(device, [[1.0]])
        device.replay(device.capture([kernels.Add(x=x, y=x, out=x)] * 3))
        assert device.read(x) == 8
    assert [type(record) for record in new.of("replay_trace")] == [tp.Step]  # The backend's own record is a list.
    assert "Recorder, of contract version 1, is not shown Step.outputs" in caplog.text


def test_a_step_that_an_extension_rewrites_is_routed_anew(added_in_2):
    class Rewriter:
        contract_version = 2

        @hookimpl
        def capture_trace(self, step):
            return attrs.evolve(step, kernels=(attrs.evolve(step.kernels[0], function="relu2"),))

    added_in_2(kernels.Activation, "function", ["relu2"])
    with tp.open_device(Old, extensions=[Rewriter()]) as device:
        kernel = activation(device, "relu")
        device.replay(device.capture([kernel]))
        assert (device.read(kernel.out).tolist(), device.fallbacks) == ([[0, 9]], {"Activation": 1})


def test_a_new_policy_gets_nothing_and_leaves_the_backends_own_in_place(added_in_2, caplog):
    added_in_2(tp.L2Policy, "hit_ratio", ["auto"])
    with tp.open_device(Old) as device:
        buffer = put(device, [1.0])
        with device.l2_policy(tp.L2Policy(buffer=buffer)):
            with device.l2_policy(tp.L2Policy(buffer=buffer, hit_ratio="auto")) as grant:
                assert grant == tp.L2Grant()
            assert device.l2_state().window_bytes == 4
        assert device.l2_state().window_bytes == 0
    assert "is not shown L2Policy.hit_ratio 'auto'" in caplog.text


# Page tables


def attention(device):
    """One row, which attends to one token whose value is 7."""
    keys, values = (put(device, np.full((3, 1, 2, 1), 7.0), Purpose.PAGED_KV) for _ in range(2))
    batch = paged_batch(device, [0], [0, 1], [[1]], PageTableUse.DECODE, 3, 2)
    queries, out = put(device, [[1.0]]), put(device, [[0.0]])
    return kernels.PagedAttention(queries=queries, key_cache=keys, value_cache=values, batch=batch, out=out, scale=1)


def table_for(device, use):
    layout = tp.PageTableLayout(block_size=2, raw_capacity_width=2, prefill_width=2, decode_width=2, alignment=1)
    batch = {"blocks": np.array([[1]]), "first_positions": np.array([0]), "lengths": np.array([1])}
    return device.fill_page_table(tp.PageTableRequest(use=use, layout=layout, **batch)).tolist()


def test_a_new_use_gets_the_default_table_and_only_its_kernels_fall_back(added_in_2):
    added_in_2(PageTableUse, "value", ["prefill_read"])
    with tp.open_device(Old) as device:
        assert table_for(device, PageTableUse.PREFILL_READ) == [[1, 0]]
        assert table_for(device, PageTableUse.DECODE) == [[1, -1]]  # The backend's own padding.
        older = attention(device)
        newer = attrs.evolve(older, batch=attrs.evolve(older.batch, use=PageTableUse.PREFILL_READ))
        device.launch(newer)
        assert (device.read(newer.out), device.fallbacks, device.supports(older)) == (7, {"PagedAttention": 1}, True)


@pytest.mark.parametrize(
    ("newer", "ask"),
    [
        ((tp.PageGeometry, "max_prefill_chunk_size"), lambda device: device.resolve_page_layout(GEOMETRY)),
        ((tp.PageTableLayout, "alignment"), lambda device: table_for(device, PageTableUse.DECODE)),
    ],
    ids=["geometry", "request"],
)
def test_a_backend_that_could_not_shape_a_table_reads_none_even_in_an_earlier_trace(added_in_2, newer, ask):
    added_in_2(*newer)
    old = Watcher()
    with tp.open_device(Old, extensions=[old]) as device:
        kernel = attention(device)
        trace = device.capture([kernel])
        device.launch(kernel)
        ask(device)
        device.write(kernel.out, [[0.0]])
        device.replay(trace)
        assert device.read(kernel.out) == 7
        device.launch(kernel)
        assert device.fallbacks == {"PagedAttention": 2}
    assert [name for name in old.names() if "trace" in name or "page" in name] == ["capture_trace", "release_trace"]
    with tp.open_device(Old, fallback=False) as device, pytest.raises(tp.UnsupportedError, match="page tables"):
        ask(device)


def test_a_backend_with_no_page_table_hooks_loses_nothing_to_a_new_geometry(added_in_2):
    class Defaulting(Old):
        resolve_page_layout = fill_page_table = None

    added_in_2(tp.PageGeometry, "max_prefill_chunk_size")
    with tp.open_device(Defaulting, fallback=False) as device:
        assert device.resolve_page_layout(GEOMETRY).decode_width == 8
        assert device.supports(attention(device))


def test_a_backend_gets_back_a_layout_of_its_own_class():
    class OwnLayout(tp.PageTableLayout):
        pass

    class Particular(Minimal):
        @hookimpl
        def spare_blocks(self, layout):
            return layout.decode_width

    with tp.open_device(Particular) as device:
        assert device.spare_blocks(GEOMETRY, OwnLayout.resolve(**attrs.asdict(GEOMETRY))) == 8
