"""What NVRTC makes of the kernels for each generation of card. Nothing here runs."""

import os
import re
import subprocess
from importlib import metadata

import pytest

from tests.plugins.cuda.units import every_unit
from tokenplane_cuda.compiler import compile_unit

TARGETS = (80, 90, 100, 120)
# By default the products are compiled for every card, and one variant of each other kernel for sm_90. The rest is slow.
EVERYWHERE = r"matvec.*Bfloat16 WEIGHT_BITS=16 RAGGED=0|matmul.*Bfloat16 WEIGHT_BITS=16 TILE=64 TILE_OUTPUTS=64"
ON_HOPPER = EVERYWHERE + r"|\S+$|matvec.*Bfloat16 WEIGHT_BITS=\d+ RAGGED=0|attention.*Bfloat16 HEAD=64"
ON_HOPPER += r"|box.*RANK=4 IM2COL=1|causal_conv.*TAPS=4|recurrence.*LENGTH=128|attention_decode.*Bfloat16 HEAD=576"
ON_HOPPER += r"|(sample|log_probabilities).*Bfloat16"
ON_HOPPER += r"|grouped_mat.*Bfloat16 WEIGHT_BITS=16 (RAGGED=0|TILE=128 .*STAGES=3)$"
ON_HOPPER += (
    r"|(matvec|general_lookup).*(?<!Float16) WEIGHT_BITS=6|matmul.*Bfloat16 WEIGHT_BITS=6.*TILE=128 TILE_OUTPUTS=128"
)
ON_HOPPER += r"|attention_wgmma.*Bfloat16 HEAD=128"
ON_HOPPER += r"|wgmma_matmul.*Bfloat16 WEIGHT_BITS=(16|6) .*TILE=128"

QUANTIZED = ("wgmma_matmul", "matvec", "matmul", "grouped_matvec", "grouped_matmul", "dequantize_rows", "decode_rows")
WIDE_LOAD, WIDE_STORE = r"LDG\.E\S*\.128", r"STG\.E\S*\.128"
FLOAT_ATOMIC = r"\b(ATOM[GS]?|REDG?)\.\S*(F16|F32|CAS)"
ASYNC_COPY, MATRIX_LOAD = r"LDGSTS\.E\S*\.128", r"LDSM\.16\.M88\.4"


def meant(function, macros, target):
    """The instructions that a kernel was written to use."""
    product = r"HMMA\.16816\.F32 " if macros.get("HALF") == "Float16" else r"HMMA\.16816\.F32\.BF16"
    attention = [ASYNC_COPY, MATRIX_LOAD, r"LDSM\.16\.MT88\.4", product]
    if "INT8_CACHE" in macros:
        attention += [r"LDS\.128", "PRMT"]
    bounded_wait = [r"SYNCS\.PHASECHK", "GLOBALTIMER", r"BPT\.TRAP"]
    feed = [r"UTMALDG\.2D", r"FENCE\.VIEW\.ASYNC\.S", *bounded_wait] if target >= 90 else [ASYNC_COPY]
    decoding = [r"LDG\.E\.NA\.128", r"STS\.128"] if "SCALE_TYPE" in macros else []
    wgmma_decoding = [r"LDG\.E\.NA\.128", r"STS\.128"] if macros.get("WEIGHT_BITS") != 16 else []
    # The wait leaves one group running, which the assembler would not if it had serialised them.
    wgmma = [r"HGMMA\.64x128x16\.F32" + (" " if macros.get("HALF") == "Float16" else r"\.BF16"), "USETMAXREG"]
    wgmma += [r"WARPGROUP\.DEPBAR\.LE gsb0, 0x1"]
    return {
        "matvec": [r"LDG\.E\.NA\.128", product],
        "matmul": [*feed, *decoding, MATRIX_LOAD, product],
        "wgmma_matmul": [*feed, *wgmma_decoding, *wgmma, WIDE_STORE],
        "grouped_matvec": [r"LDG\.E\.NA\.128", product],
        "grouped_matmul": [ASYNC_COPY, *decoding, MATRIX_LOAD, product, WIDE_STORE],
        "route": ["SHFL", r"ATOMS\.(ADD|POPC)"],
        "combine": [WIDE_LOAD, WIDE_STORE],
        "multiply_by_thread": [],
        "multiply_by_warp": ["SHFL"],
        "attend_decode": attention,
        "attend_prefill": attention,
        "attend_packed": attention,
        "layer_norm": [WIDE_LOAD, WIDE_STORE, "SHFL"],
        "attend_wgmma": [
            rf"HGMMA\.64x{macros.get('KEYS')}x16\.F32\S* R\d+, gdesc",
            rf"HGMMA\.64x{macros.get('HEAD')}x16\.F32\S* R\d+, R\d+, gdesc\S*\.tnspB",
            # The softmax comes between the waits for the two products, so it runs beside the second.
            r"DEPBAR\.LE gsb0, 0x1(?:(?!DEPBAR)[\s\S])*FMNMX(?:(?!DEPBAR)[\s\S])*MUFU\.EX2",
            "USETMAXREG",
            *feed,
        ],
        "load_box": [rf"UTMALDG\.{macros.get('RANK')}D" + r"\.IM2COL" * macros.get("IM2COL", 0), *bounded_wait],
        "multiply_in_warpgroups": [r"HGMMA\.64x256x16\.F32\.BF16"],
        "multiply_in_registers": [product],
        "dequantize_rows": [WIDE_STORE],
        "decode_rows": [r"LDG\.E\.NA\.128", WIDE_STORE],
        "reorder_columns": [WIDE_LOAD, WIDE_STORE],
        "rope_and_write": [],
        "rope_and_write_int8": ["SHFL"],
        "move_int8_slots": [WIDE_LOAD, WIDE_STORE],
        "norm_rope_and_write": [r"LDG?\.E\.128", "SHFL"],
        "scatter": [],
        "sample": [WIDE_LOAD, r"ATOMS\.ADD"],
        "log_probabilities": [WIDE_LOAD],
        "causal_conv": [WIDE_LOAD, WIDE_STORE],
        "gated_delta": [r"LDG\.E\S*\.64", r"STG\.E\S*\.64", r"LDS\.128", "SHFL"],
        "selective_scan": [WIDE_LOAD, WIDE_STORE, r"LDS\.128", "SHFL"],
        **dict.fromkeys(("copy_rows", "elementwise", "rms_norm", "move_slots", "lora_expand"), (WIDE_LOAD, WIDE_STORE)),
        **dict.fromkeys(("argmax", "top_k", "lora_shrink", "read_memory"), (WIDE_LOAD,)),
    }[function]


def marks(unit, target):
    return () if re.match(ON_HOPPER if target == 90 else EVERYWHERE, str(unit)) else pytest.mark.slow


def assert_only_weights_come_before_the_wait(function, macros, code):
    """The assembler may move a CONSTANT load across the wait for the previous kernel, so only weights may use one.

    They do for their loads of under 16 bytes, which in the simple formats are only those of the scales.
    """
    widths = ("U8.", "U16.", "", "64.") if "SCALE_TYPE" in macros else ("U16.",)
    narrow, accesses = {f"LDG.E.{width}CONSTANT" for width in widths}, r"(?:LDG|STG|ATOMG|UTMALDG|LD\.|ST\.)\S*"
    early, _ = code.split("ACQBULK")
    assert set(re.findall(accesses, early)) - narrow == ({"LDG.E.NA.128"} if function == "matvec" else set())
    assert set(re.findall(r"LDG\S*CONSTANT", code)) <= (narrow if function in QUANTIZED else set())


def disassemble(cubin, folder):
    """Each kernel's machine code, by its name."""
    tools = metadata.distribution("nvidia-cuda-cuobjdump")
    (program,) = (tools.locate_file(file) for file in tools.files if file.name == "cuobjdump")
    (folder / "unit.cubin").write_bytes(cubin)
    environment = os.environ | {"NVDISASM_PATH": str(program.parent)}
    text = subprocess.check_output([program, "-sass", folder / "unit.cubin"], text=True, env=environment)
    return dict(part.split(None, 1) for part in text.split("Function : ")[1:])


@pytest.mark.parametrize(
    ("unit", "target"),
    [
        pytest.param(unit, target, id=f"sm_{target} {unit}", marks=marks(unit, target))
        for target in TARGETS
        for unit in every_unit(target)
    ],
)
def test_a_unit_compiles_with_no_spills_to_the_instructions_that_were_meant(unit, target, tmp_path):
    cubin, log = compile_unit(unit, target)
    functions = disassemble(cubin, tmp_path)
    assert functions
    assert "warning" not in log
    assert not re.search(r"wgmma.mma_async|warpgroup\.|setmaxnreg", log)  # The assembler objects to nothing.
    assert re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log) == [("0", "0")] * len(functions)
    for function, code in functions.items():
        assert [wanted for wanted in meant(function, dict(unit.macros), target) if not re.search(wanted, code)] == []
        assert not re.search(FLOAT_ATOMIC, code)  # Its sums would depend on the order of the threads.
        if "USETMAXREG" in code:  # With fewer at the launch, a warpgroup that asks for more would wait for ever.
            assert "Used 168 registers" in log
        if target >= 90:
            assert_only_weights_come_before_the_wait(function, dict(unit.macros), code)
