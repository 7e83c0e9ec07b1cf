"""The product of quantised weights with activations that have been rounded to int8.

Each group's integer sum is exact, and the groups are scaled and added in order. So a result depends neither on the
batch nor on which instructions the CPU has.
"""

import functools
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kvkeep.backends.cpu.dots import DOTS, Dots, best_dots
from kvkeep.backends.cpu.memory import (
    F32,
    I32,
    I64,
    INT,
    VOID,
    kernel,
    pointer,
    primitive,
    set_float,
    set_int32,
)
from kvkeep.backends.cpu.shuffles import SHUFFLES, Shuffle, best_shuffle
from kvkeep.backends.cpu.sources import SOURCES_HASH
from kvkeep.backends.cpu.target import FEATURES, TRIPLE
from kvkeep.backends.cpu.tiles import PANEL, STRIP
from kvkeep.backends.cpu.unpacking import READS_ONE_STREAM, STEP_WEIGHTS, UNPACKERS, Block, Group
from kvkeep.backends.cpu.vectors import (
    FLOATS,
    LANES,
    emit_fma,
    emit_splat,
    lane_max,
    lane_sum,
    larger,
    like,
    load,
    rounded,
    splat,
    store_int8_before,
)
from kvkeep.backends.formats import FORMATS, INPUT_GROUP, Format

INSTRUCTIONS = best_dots(TRIPLE, FEATURES)
SHUFFLE = SHUFFLES[best_shuffle(TRIPLE, FEATURES)]
INTEGER_ROWS = 4  # tokens in a tile; their sums must fit in AVX2's registers
# A rounded group of inputs has its int8 values, and then these four words.
SCALE, SCALED_SUM, SUM, FIRST_HALF_SUM = range(4)
ROUNDED_BYTES = INPUT_GROUP + 16
PRODUCT = ir.FunctionType(ir.VoidType(), [I64] * 7)
# Each format's compiled product. Kernels find the table by its name, since its address differs at each start.
_TABLE, _ADDRESSES = "kvkeep_products", np.zeros(len(FORMATS), np.int64)
llvm.add_symbol(_TABLE, _ADDRESSES.ctypes.data)


@kernel
def round_row(target: int, source: int, depth: int) -> None:
    """The kernel's side of `round_inputs`."""
    for at in range(0, depth, INPUT_GROUP):
        first, second, zero = load(source, at), load(source, at + LANES), splat(0.0)
        scale = max(lane_max(larger(larger(first, zero - first), larger(second, zero - second))) / 127, 1e-30)
        first, second = rounded(first / splat(scale)), rounded(second / splat(scale))
        group = target + at // INPUT_GROUP * ROUNDED_BYTES
        store_int8_before(group, 0, first, INPUT_GROUP)
        store_int8_before(group, LANES, second, INPUT_GROUP)
        total, words = lane_sum(first + second), group + INPUT_GROUP
        set_float(words, SCALE, scale + 0 * total)  # not a number if an input is not, which integers cannot show
        set_float(words, SCALED_SUM, scale * total)
        set_int32(words, SUM, int(total))
        set_int32(words, FIRST_HALF_SUM, int(lane_sum(first)))


def add_group(b: Any, dots: Dots, group: Group, first_input: int, tokens: list[Any], outs: list[Any]) -> None:
    """`tokens` are the addresses of each token's rounded inputs, and the group begins at their `first_input`."""
    number, within = divmod(first_input, INPUT_GROUP)

    def word(token: Any, kind: Any, offset: int) -> Any:
        return b.load(pointer(b, token, kind, number * ROUNDED_BYTES + offset), align=4)

    def extra(token: Any, kind: Any, which: int) -> Any:
        return emit_splat(b, word(token, kind, INPUT_GROUP + 4 * which))

    inputs = [lambda at, token=token: word(token, I32, within + 4 * at) for token in tokens]
    scale, minimum = group.scale(), group.minimum and group.minimum()
    sums = dots.sums(b, group.quads, inputs, group.bits)
    zero = 128 if dots.raises(group.bits, len(tokens)) else group.zero
    for token, out, total in zip(tokens, outs, sums, strict=True):
        if zero:
            input_sum = extra(token, I32, SUM if 4 * len(group.quads) == INPUT_GROUP else FIRST_HALF_SUM)
            input_sum = b.sub(extra(token, I32, SUM), input_sum) if within else input_sum
            total = b.sub(total, b.mul(input_sum, like(total, zero)))
        result = emit_fma(b, b.sitofp(total, FLOATS), b.fmul(scale, extra(token, F32, SCALE)), b.load(out, align=4))
        if minimum:
            result = emit_fma(b, b.fneg(minimum), extra(token, F32, SCALED_SUM), result)
        b.store(result, out, align=4)


def emit_product(b: Any, dots: Dots, shuffle: Shuffle, form: Format, rows: int, *arguments: Any) -> None:
    """Add to `out` [rows, PANEL] the product of the rounded rows at `left` with a panel of weights."""
    out, left, left_stride, panel, strip_stride, depth = arguments
    step_weights = STEP_WEIGHTS.get(form, form.weights)
    steps, step_bytes = form.weights // step_weights, STRIP * form.size * step_weights // form.weights
    counts = b.udiv(depth, I64(step_weights)), I64(PANEL // STRIP)
    order = slice(None, None, -1 if READS_ONE_STREAM else 1)  # the loops follow the weights' order in memory
    with cgutils.for_range(b, counts[order][0]) as outer, cgutils.for_range(b, counts[order][1]) as inner:
        step, strip = (outer, inner)[order]
        start = b.add(panel, b.mul(strip.index, strip_stride))
        address = b.add(start, b.mul(b.udiv(step.index, I64(steps)), I64(STRIP * form.size)))
        block = Block(b, shuffle, form, address, b.add(start, b.mul(step.index, I64(step_bytes))), step_bytes)
        inputs = b.add(left, b.mul(step.index, I64(step_weights // INPUT_GROUP * ROUNDED_BYTES)))
        tokens = [b.add(inputs, b.mul(left_stride, I64(row))) for row in range(rows)]
        columns = b.add(out, b.mul(strip.index, I64(4 * STRIP)))
        outs, first_input = [pointer(b, columns, FLOATS, 4 * PANEL * row) for row in range(rows)], 0
        for group in UNPACKERS[form](block, b.urem(step.index, I64(steps))):
            add_group(b, dots, group, first_input, tokens, outs)
            first_input += 4 * len(group.quads)


def product_function(module: Any, dots: Dots, shuffle: Shuffle, form: Format) -> Any:
    """Define a function in `module` that takes a count of rows, and then the arguments of `emit_product`."""
    function = ir.Function(module, PRODUCT, f"kvkeep_times_{form.name}")
    function.attributes.add("noinline")  # or it would be compiled twice, since Numba wraps its caller
    b, (count, *arguments) = ir.IRBuilder(function.append_basic_block()), function.args
    for rows in range(1, INTEGER_ROWS + 1):
        with b.if_then(b.icmp_signed("==", count, I64(rows))):
            emit_product(b, dots, shuffle, form, rows, *arguments)
    b.ret_void()
    return function


@intrinsic(prefer_literal=True)
def _product(context: Any, kind: Any, arguments: Any) -> Any:
    """The product of the format `FORMATS[kind]`, as a kernel's built-in. `kind` must be a constant."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        function = product_function(b.module, DOTS[INSTRUCTIONS], SHUFFLE, FORMATS[kind.literal_value])
        b.call(function, cgutils.unpack_tuple(b, values[1]))
        return context.get_dummy_value()

    return VOID(kind, arguments), generate


@functools.cache
def compile_product(form: Format) -> Any:
    """Compile one format's product, or load it from Numba's cache. So a start pays only for its model's formats."""
    kind, key = FORMATS.index(form), f"{INSTRUCTIONS} {SOURCES_HASH}"

    def product(count: int, out: int, left: int, left_stride: int, panel: int, strip_stride: int, depth: int) -> None:
        if len(key) > 0:  # always true; it puts `key` in the closure
            _product(kind, (count, out, left, left_stride, panel, strip_stride, depth))

    # The name picks the cache's files. Two processes that added different formats to one index could mix them up.
    product.__qualname__ = f"times_{form.name}"
    compiled = numba.cfunc(VOID(*[INT] * len(PRODUCT.args)), cache=True)(product)
    _ADDRESSES[kind] = compiled.address
    return compiled


@primitive(VOID, *[INT] * 8)
def times_blocks(b: Any, kind: Any, *arguments: Any) -> None:
    """Call the product of the format `FORMATS[kind]`, which `compile_product` has compiled."""
    table = b.module.globals.get(_TABLE) or ir.GlobalVariable(b.module, I64, _TABLE)
    b.call(b.inttoptr(b.load(b.gep(table, [kind])), PRODUCT.as_pointer()), arguments)
