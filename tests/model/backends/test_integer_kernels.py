"""The integer kernels, against the gguf package's decoding and plain arithmetic. It needs no torch."""

import ctypes
import functools
import re

import gguf
import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from gguf_blocks import random_blocks
from kvkeep.backends.cpu.dots import DOTS, Dots, best_dots
from kvkeep.backends.cpu.integer_tiles import INSTRUCTIONS, ROUNDED_BYTES, SHUFFLE, emit_product
from kvkeep.backends.cpu.memory import I64
from kvkeep.backends.cpu.target import FEATURES, TRIPLE
from kvkeep.backends.cpu.unpacking import WORD_ORDERS
from kvkeep.backends.cpu.vectors import emit_shuffle
from kvkeep.backends.formats import FORMATS, Q4_K, Q8_0

ROWS, DEPTH = 3, 512


class EmulatedVnni(Dots):
    """The real instruction multiplies unsigned by signed bytes, and adds four products to a word."""

    def add_products(self, b, total, weights, inputs):
        wide = ir.VectorType(total.type.element, weights.type.count)
        products = b.mul(b.zext(weights, wide), b.sext(inputs, wide))
        for first in range(4):
            total = b.add(total, emit_shuffle(b, products, products, list(range(first, wide.count, 4))))
        return total


RUNNABLE = {
    name: dots for name, dots in DOTS.items() if f"+{name}" in FEATURES.split(",") or name in ("plain", INSTRUCTIONS)
}
RUNNABLE["emulated vnni"] = EmulatedVnni("", 16, raises_weights=True)


def compiled(dots, form, triple, features):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), "product")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_product(builder, dots, SHUFFLE, form, ROWS, *function.args)
    builder.ret_void()
    return llvm.parse_assembly(str(module)), llvm.Target.from_triple(triple).create_target_machine(
        features=features, opt=1
    )


@functools.cache
def case(form):
    """64 columns of weights, and rounded inputs. The first row of each is as extreme as can be."""
    blocks, random = random_blocks(form.name, 64, DEPTH), np.random.default_rng(0)
    if form is Q8_0:
        blocks.reshape(64, -1, 34)[0, :, 2:] = 128
    elif form.scale_at is not None or form is Q4_K:
        blocks.reshape(64, -1, form.size)[0, :, 4 : form.scale_at or None] = 255
    values, scales = random.integers(-127, 128, (ROWS, DEPTH // 32, 32)), random.random((ROWS, DEPTH // 32), np.float32)
    values[0], values[1] = 127, -127
    rounded = np.zeros(scales.shape, [("values", "i1", 32), ("floats", "f4", 2), ("sums", "i4", 2)])
    rounded["values"], rounded["floats"] = values, np.stack([scales, scales * values.sum(-1)], -1)
    rounded["sums"] = np.stack([values.sum(-1), values[..., :16].sum(-1)], -1)
    assert rounded.itemsize == ROUNDED_BYTES
    return blocks, rounded, (values * scales[..., None].astype(float)).reshape(ROWS, -1)


def product(dots, form):
    blocks, rounded, _ = case(form)
    by_strip = blocks.reshape(4, 16, -1, form.size).transpose(0, 2, 1, 3)
    at = form.size if form.scale_at is None else form.scale_at
    words = (
        np.delete(by_strip, np.s_[at : at + form.scale_bytes], -1).reshape(*by_strip.shape[:3], -1, 4).swapaxes(2, 3)
    )
    words = words[:, :, WORD_ORDERS.get(form, slice(None))]
    parts = [each.reshape(4, by_strip.shape[1], -1) for each in (by_strip[..., at : at + form.scale_bytes], words)]
    strips, out = np.ascontiguousarray(np.concatenate(parts, -1)), np.zeros((ROWS, 64), np.float32)
    engine = llvm.create_mcjit_compiler(*compiled(dots, form, TRIPLE, FEATURES))
    engine.finalize_object()
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)(engine.get_function_address("product"))
    run(out.ctypes.data, rounded.ctypes.data, rounded[0].nbytes, strips.ctypes.data, strips[0].nbytes, DEPTH)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS[1:], ids=lambda form: form.name)
def test_every_cpus_instructions_give_the_same_bits_and_the_right_product(form):
    blocks, _, inputs = case(form)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[form.name]).astype(float)
    first, *others = (product(dots, form) for dots in RUNNABLE.values())
    assert (np.abs(first - inputs @ weights.T) < 1e-6 * (np.abs(inputs) @ np.abs(weights).T)).all()
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("triple", "features", "name", "instruction"),
    [
        ("x86_64-linux", "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vl,+avx512vnni", "avx512vnni", r"vpdpbusd.*zmm"),
        ("x86_64-linux", "+avx2,+fma,+f16c,+avxvnni,-avx512vnni", "avxvnni", r"vex}\s+vpdpbusd.*ymm"),
        ("x86_64-linux", "+avx2,+fma,+f16c,-avxvnni", "avx2", "vpmaddubsw"),
        ("aarch64-linux", "+neon,+dotprod", "dotprod", "sdot"),
        ("aarch64-linux", "+neon,-dotprod", "plain", "mul"),
    ],
)
def test_each_cpu_gets_its_own_instructions(triple, features, name, instruction):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        module, machine = compiled(DOTS[best_dots(triple, features)], Q8_0, triple, features)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot compile for {triple}")
    module.verify()
    assert best_dots(triple, features) == name and re.search(instruction, machine.emit_assembly(module))
