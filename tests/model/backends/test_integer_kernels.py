"""The integer kernels, against the gguf package's decoding and plain arithmetic. It needs no torch."""

import ctypes
import re
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import patch

import gguf
import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from llvmlite import ir

from gguf_blocks import float_scales_at, random_blocks
from kvkeep.backends.cpu import integer_tiles, target
from kvkeep.backends.cpu.dots import DOTS, Dots, best_dots
from kvkeep.backends.cpu.integer_tiles import Product
from kvkeep.backends.cpu.products import INSTRUCTIONS, SHUFFLE, compile_product
from kvkeep.backends.cpu.rounding import ROUNDED_BYTES, round_row
from kvkeep.backends.cpu.shuffles import SHUFFLES, best_shuffle
from kvkeep.backends.cpu.target import FEATURES, READS_ONE_STREAM, TRIPLE
from kvkeep.backends.cpu.unpacking import WORD_ORDERS
from kvkeep.backends.cpu.vectors import emit_shuffle
from kvkeep.backends.formats import FORMATS, IQ4_NL, MXFP4, Q6_K

ROWS = 19
Compiled = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 7)


class EmulatedVnni(Dots):
    """The real instruction multiplies unsigned by signed bytes, and adds four products to a word."""

    def add_products(self, b, total, weights, inputs):
        wide = ir.VectorType(total.type.element, weights.type.count)
        products = b.mul(b.zext(weights, wide), b.sext(inputs, wide))
        for first in range(4):
            total = b.add(total, emit_shuffle(b, products, products, list(range(first, wide.count, 4))))
        return total


def runnable(kinds, own):
    return {name: each for name, each in kinds.items() if f"+{name}" in FEATURES.split(",") or name in ("plain", own)}


OTHER_DOTS = {name: dots for name, dots in runnable(DOTS, INSTRUCTIONS).items() if name != INSTRUCTIONS}
OTHER_DOTS["emulated vnni"] = EmulatedVnni("", 16, raises_weights=True, columns=32)


def compiled(product, triple, features):
    module = ir.Module()
    # Smaller tiles take the same paths, and compile several times as fast.
    with patch.object(integer_tiles, "INTEGER_ROWS", 2 if product.form.weights == 32 else 1):
        product.define(module)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features, opt=1)
    return llvm.parse_assembly(str(module)), machine


@numba.njit
def round_rows(target, source, depth):
    for row in range(ROWS):
        round_row(target + row * ROUNDED_BYTES, ROWS * ROUNDED_BYTES, source + 4 * row * depth, depth)


class Case:
    """64 columns of weights, and inputs that rounding leaves as they are. The first few of each are extreme."""

    def __init__(self, form):
        self.form, random = form, np.random.default_rng(0)
        self.depth = depth = 512 + form.weights  # so that the small blocks end in part of a stretch
        blocks = random_blocks(form.name, 64, depth).reshape(64, -1, form.size)
        scales = [at + byte for at in float_scales_at(form.name) for byte in (0, 1)] + [0] * (form is MXFP4)
        for column, byte in enumerate((0, 0x77, 0x80, 0xFF)):
            blocks[column][:, np.delete(np.arange(form.size), scales)] = byte
        if form is Q6_K:  # the lowest weights, times the lowest multipliers
            blocks[4, :, :192], blocks[4, :, 192:208] = 0, 0x80
        self.weights = gguf.dequantize(blocks.reshape(64, -1), gguf.GGMLQuantizationType[form.name]).astype(float)
        self.strips = as_strips(blocks, form)
        values = random.integers(-127, 128, (ROWS, depth // 32, 32))
        values[..., 5], values[0], values[1], values[2] = 127, 127, -127, [127, 127, -127, -127] * 8
        self.inputs = (values * 2.0 ** random.integers(-3, 3, (ROWS, depth // 32, 1))).reshape(ROWS, -1).astype("f4")
        self.rounded = np.zeros((depth // 32, ROWS, ROUNDED_BYTES), np.uint8)
        round_rows(self.rounded.ctypes.data, self.inputs.ctypes.data, depth)

    def run(self, address, batch=ROWS, is_one_stream=READS_ONE_STREAM):
        out = np.zeros((ROWS, 64), np.float32)
        strips = self.strips.swapaxes(0, 1).copy().swapaxes(0, 1) if is_one_stream else self.strips
        for first in range(0, ROWS, batch):
            rows = out[first].ctypes.data, self.rounded[0, first].ctypes.data, self.rounded.strides[0]
            Compiled(address)(min(batch, ROWS - first), *rows, strips.ctypes.data, strips.strides[0], self.depth)
        return out

    def run_with(self, dots, shuffle, is_one_stream=READS_ONE_STREAM):
        """Return the product of all the rows at once, which must also be that of each row alone."""
        product = Product(self.form, dots, shuffle, is_one_stream)
        engine = llvm.create_mcjit_compiler(*compiled(product, TRIPLE, FEATURES))
        engine.finalize_object()
        address = engine.get_function_address(f"kvkeep_times_{self.form.name}")
        together, alone = (self.run(address, batch, is_one_stream) for batch in (ROWS, 1))
        assert together.tobytes() == alone.tobytes()
        return together


def as_strips(blocks, form):
    by_strip = blocks.reshape(4, 16, -1, form.size).transpose(0, 2, 1, 3)
    scale = slice(form.scale_at or 0, (form.scale_at or 0) + form.scale_bytes)
    words = np.delete(by_strip, scale, -1).reshape(*by_strip.shape[:3], -1, 4).swapaxes(2, 3)
    words = words[:, :, WORD_ORDERS.get(form, slice(None))]
    parts = [each.reshape(4, by_strip.shape[1], -1) for each in (by_strip[..., scale], words)]
    return np.ascontiguousarray(np.concatenate(parts, -1))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS[1:], ids=lambda form: form.name)
def test_each_format_gives_the_right_product_and_the_same_bits_in_any_batch(form):
    case, address = Case(form), compile_product(form).address
    found = case.run(address)
    assert (np.abs(found - case.inputs @ case.weights.T) <= 1e-6 * (np.abs(case.inputs) @ np.abs(case.weights).T)).all()
    assert all(case.run(address, batch).tobytes() == found.tobytes() for batch in (1, 2, 3, 4, 5, 6, 12))


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS[1:], ids=lambda form: form.name)
@pytest.mark.long
def test_every_cpus_instructions_give_the_same_bits(form):
    case = Case(form)
    expected = case.run(compile_product(form).address)
    for name, dots in OTHER_DOTS.items():
        is_one_stream = name == "emulated vnni"  # so that both layouts run on any CPU
        assert case.run_with(dots, SHUFFLES[SHUFFLE], is_one_stream).tobytes() == expected.tobytes(), name


@pytest.mark.slow
@pytest.mark.parametrize("name", runnable(SHUFFLES, SHUFFLE))
def test_every_cpus_look_ups_give_the_same_bits(name):
    case = Case(IQ4_NL)
    expected = case.run(compile_product(IQ4_NL).address)
    assert case.run_with(DOTS[INSTRUCTIONS], SHUFFLES[name]).tobytes() == expected.tobytes()


AVX2 = "+ssse3,+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vl"


@pytest.mark.parametrize(
    ("triple", "features", "name", "instructions"),
    [
        ("x86_64-linux", f"{AVX512},+avx512vnni", "avx512vnni", "vpdpbusd.*zmm vpshufb.*zmm"),
        ("x86_64-linux", f"{AVX2},+avxvnni,-avx512vnni", "avxvnni", r"vex}\s+vpdpbusd.*ymm vpshufb.*ymm"),
        ("x86_64-linux", f"{AVX2},-avxvnni", "avx2", "vpmaddubsw vpshufb.*ymm"),
        ("aarch64-linux", "+neon,+dotprod", "dotprod", "sdot tbl"),
        ("aarch64-linux", "+neon,-dotprod", "plain", "mul tbl"),
    ],
)
def test_each_cpu_gets_its_own_instructions(triple, features, name, instructions):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    product = Product(MXFP4, DOTS[best_dots(triple, features)], SHUFFLES[best_shuffle(triple, features)], False)
    try:
        module, machine = compiled(product, triple, features.replace(",+dotprod", ""))  # as Numba would have them
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot compile for {triple}")
    module.verify()
    assembly = machine.emit_assembly(module)
    assert best_dots(triple, features) == name and all(re.search(each, assembly) for each in instructions.split())


@pytest.mark.parametrize(
    ("triple", "capabilities", "chosen", "name"),
    [
        ("aarch64-unknown-linux-gnu", 0x119FFF, None, "dotprod"),
        ("aarch64-unknown-linux-gnu", 0x8FF, None, "plain"),
        ("aarch64-unknown-linux-gnu", 0x119FFF, "+neon", "plain"),
        ("x86_64-unknown-linux-gnu", 0x119FFF, None, "plain"),
    ],
)
def test_linux_says_whether_an_arm_cpu_has_the_dot_product(triple, capabilities, chosen, name, monkeypatch):
    libc = SimpleNamespace(getauxval=lambda key: {16: capabilities}[key])
    monkeypatch.setattr(target.ctypes, "CDLL", lambda name: libc)
    monkeypatch.setattr(target.config, "CPU_FEATURES", chosen)
    assert best_dots(triple, target.with_unlisted_features(triple, "+neon")) == name


def test_the_l1_data_cache_is_told_from_the_other_caches(tmp_path):
    assert target.l1_data_bytes(tmp_path) == 32768
    for index, values in enumerate([(1, "Instruction", "64K"), (2, "Data", "1024K"), (1, "Data", "48K"), (1, "Data")]):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, value in zip(("level", "type", "size"), values, strict=False):
            (folder / name).write_text(f"{value}\n")
    assert target.l1_data_bytes(tmp_path) == 49152


def test_a_compiled_product_is_reused_by_the_next_start():
    compile_product(FORMATS[-1])
    script = "from kvkeep.backends.cpu.products import *; print(compile_product(FORMATS[-1]).cache_hits)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"
