"""Converts keys and values between floats and stored rows. These kernels do what `codec.py` and `codebook.py` do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from kvkeep.backends.codebook import CENTRES, LARGEST_SCALE, MEAN_BITS, SCALE_SHIFT, SMALLEST_SCALE, Codebook
from kvkeep.backends.codec import VALUE
from kvkeep.backends.cpu.memory import (
    F32,
    FLOAT,
    I8,
    I16,
    I32,
    I64,
    INT,
    VOID,
    copy_bytes,
    get_float,
    kernel,
    pointer,
    primitive,
    set_float,
)
from kvkeep.backends.cpu.shuffles import SHUFFLES, best_shuffle
from kvkeep.backends.cpu.target import FEATURES, TRIPLE
from kvkeep.backends.cpu.vectors import (
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT8,
    ITEM_BYTES,
    LANES,
    VECTOR,
    constant,
    emit_fma,
    emit_load,
    emit_shuffle,
    emit_splat,
    first_lanes,
    lane_max,
    larger,
    load,
    rounded,
    splat,
    store,
    store_float16_before,
    store_int8_before,
)

CODED = -1  # the kind of `int4` rows, beside those of `vectors.py`
KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.int8: INT8, torch.uint8: CODED}
# A *book* is the part of a codebook for one head's keys or values. It has these vectors for each group of channels.
FIRST_BITS, PICKS, MASKS, FACTORS, OFFSETS, INVERSE_SPREADS, HALF_LEVELS, FIRST_CENTRE = range(8)
BOOK_LINES = FIRST_CENTRE + CENTRES
WORDS = ir.VectorType(I32, LANES)


def lay_out_books(codebook: Codebook) -> Tensor:
    """Return all books, as [cache_heads, KEY or VALUE, groups, BOOK_LINES, LANES]."""
    first_bits, levels, spreads = codebook.first_bits, 1 << codebook.bits, codebook.spreads
    # A code lies in two bytes, counted from its group's first. They become the middle bytes of a float from 1 to 2,
    # which saves shifting the code and converting it. Spreads have few bits, so that taking the 1 off again is exact.
    first_bytes, shifts = (first_bits // 8).unflatten(-1, (-1, LANES)), 8 + first_bits % 8
    low = (first_bytes - first_bytes[..., :1]).flatten(-2)
    picks, masks = low << 8 | (low + 1) << 16, (levels - 1) << shifts
    factors = 2 * spreads / levels * (1 << 23 - shifts)
    lines = [integers.int().view(torch.float32) for integers in (first_bits, picks, masks)]
    lines += [factors, spreads * (1 / levels - 1) - factors, 1 / spreads, levels / 2]
    return torch.cat([torch.stack(lines, -2), codebook.centres], -2).unflatten(-1, (-1, LANES)).transpose(-2, -3)


@primitive(VECTOR, VECTOR)
def mixed(b: Any, values: Any) -> Any:
    """Multiply by the orthonormal Hadamard matrix, which is its own inverse."""
    for distance in (1, 2, 4, 8):
        partners = emit_shuffle(b, values, values, [lane ^ distance for lane in range(LANES)])
        values = emit_fma(b, values, FLOATS([-1.0 if lane & distance else 1.0 for lane in range(LANES)]), partners)
    return b.fmul(values, constant(LANES**-0.5))


@primitive(VOID, INT, INT)
def set_uint16(b: Any, address: Any, value: Any) -> None:
    b.store(b.trunc(value, I16), pointer(b, address, I16), align=1)


@primitive(INT, FLOAT)
def bits_of(b: Any, value: Any) -> Any:
    return b.zext(b.bitcast(value, I32), I64)


@primitive(FLOAT, INT)
def from_bits(b: Any, bits: Any) -> Any:
    return b.bitcast(b.trunc(bits, I32), F32)


@kernel
def sizes(values: Any) -> Any:
    return larger(values, splat(0.0) - values)


@kernel
def book_of(tables: Any, cache_head: int, part: int) -> int:
    return tables.books + 4 * (2 * cache_head + part) * BOOK_LINES * (tables.head_dim + -tables.head_dim % LANES)


@kernel
def in_book(line: int, channel: int) -> int:
    """The index in a book of one line's number for a channel."""
    return channel // LANES * LANES * BOOK_LINES + line * LANES + channel % LANES


@kernel
def rest_of(values: int, book: int, centre: int, at: int) -> Any:
    """Return how many spreads a group of channels lies from a centre."""
    difference = load(values, at) - load(book, in_book(FIRST_CENTRE + centre, at))
    return difference * load(book, in_book(INVERSE_SPREADS, at))


@kernel
def nearest_centre(values: int, book: int, size: int) -> tuple[int, float]:
    """Return the centre that leaves the smallest peak, and that peak."""
    nearest, smallest = 0, LARGEST_SCALE
    for centre in range(CENTRES):
        peaks = splat(0.0)
        for at in range(0, size, LANES):
            peaks = larger(peaks, sizes(rest_of(values, book, centre, at)))
        if lane_max(peaks) < smallest:
            nearest, smallest = centre, lane_max(peaks)
    return nearest, max(smallest, SMALLEST_SCALE)


@kernel
def encode_codes(tables: Any, cache_head: int, part: int, target: int, source: int, scratch: int) -> None:
    book, size = book_of(tables, cache_head, part), tables.head_dim
    for at in range(0, size, LANES):
        values = first_lanes(load(source, at), size - at, 0.0)
        store(scratch, at, mixed(values) if part == VALUE else values)
    centre, peak = nearest_centre(scratch, book, size)
    short_scale = (bits_of(peak) >> SCALE_SHIFT) + 1  # rounded up
    scale, zero, one = splat(from_bits(short_scale << SCALE_SHIFT)), splat(0.0), splat(1.0)
    for at in range(0, size, LANES):
        half_levels = load(book, in_book(HALF_LEVELS, at))
        codes = larger((rest_of(scratch, book, centre, at) / scale + one) * half_levels - splat(0.5), zero)
        highest = half_levels + half_levels - one
        store(scratch, at, highest - larger(highest - rounded(codes), zero))
    pending, written = 0, 0  # the bits that follow the `written` ones
    for channel in range(size + -size % LANES):
        first_bit = bits_of(get_float(book, in_book(FIRST_BITS, channel)))
        pending, written = pending >> ((first_bit & -8) - written), first_bit & -8
        pending |= int(get_float(scratch, channel)) << (first_bit & 7)
        set_uint16(target + (first_bit >> 3), pending)
    set_uint16(target + tables.row_bytes - 2, short_scale * CENTRES + centre)


@kernel
def encode(tables: Any, cache_head: int, part: int, target: int, source: int, scratch: int) -> None:
    """Store one key or value, whose floats are at `source`."""
    size = tables.head_dim
    if tables.kv_kind == CODED:
        encode_codes(tables, cache_head, part, target, source, scratch)
    elif tables.kv_kind == INT8:
        peaks = splat(0.0)
        for at in range(0, size, LANES):
            peaks = larger(peaks, sizes(first_lanes(load(source, at), size - at, 0.0)))
        scale = max(lane_max(peaks) / 127, 1e-30)
        for at in range(0, size, LANES):
            store_int8_before(target, at, first_lanes(load(source, at), size - at, 0.0) / splat(scale), size)
        set_float(target + size, 0, scale)
    elif tables.kv_kind == FLOAT16:
        for at in range(0, size, LANES):
            store_float16_before(target, at, load(source, at), size)
    else:
        copy_bytes(target, source, 4 * size)


class Source(NamedTuple):
    """Where to read the keys, or the values, of some entries of one head."""

    kind: int
    size: int  # channels
    row_bytes: int
    book: int
    entries: int  # a list of the entries' addresses
    turns: int  # a list of the addresses of the keys' rotations


class Row(NamedTuple):
    address: Any
    scale: Any = None
    centre: Any = None  # its number


class RowReader:
    """Emits LLVM IR that reads stored keys or values of one kind as floats. Coded values stay mixed.

    Work that depends only on the row, or only on the channels, is emitted apart, so that it can stay out of a loop.
    """

    def __init__(self, b: Any, kind: int, part: int, source: Source) -> None:
        self.b, self.kind, self.part, self.source = b, kind, part, source

    def row(self, index: Any) -> Row:
        b, source = self.b, self.source
        address = b.add(listed(b, source.entries, index), b.mul(source.row_bytes, I64(self.part)))
        if self.kind == INT8:
            return Row(address, emit_splat(b, b.load(pointer(b, address, F32, source.size), align=1)))
        if self.kind != CODED:
            return Row(address)
        tag = b.zext(b.load(pointer(b, address, I16, b.sub(source.row_bytes, I64(2))), align=1), I32)
        scale = b.bitcast(b.shl(b.udiv(tag, I32(CENTRES)), I32(SCALE_SHIFT)), F32)
        return Row(address, emit_splat(b, scale), b.zext(b.urem(tag, I32(CENTRES)), I64))

    def channels(self, first: Any, count: int) -> Callable[[Row], list[Any]]:
        """Return a function that loads `count` of a row's channels as vectors. Past its end they are any number."""
        b, kind, groups = self.b, self.kind, range(count // LANES)
        if kind == CODED:
            return self._coded_channels(b.udiv(first, I64(LANES)), groups)

        def load_plain(row: Row) -> list[Any]:
            start = b.add(row.address, b.mul(first, I64(ITEM_BYTES[kind])))
            vectors = [emit_load(b, kind, start, group * LANES * ITEM_BYTES[kind]) for group in groups]
            return [b.fmul(vector, row.scale) for vector in vectors] if kind == INT8 else vectors

        return load_plain

    def _coded_channels(self, first_group: Any, groups: range) -> Callable[[Row], list[Any]]:
        """Keys are read one group at a time. The groups of a value all have one layout, which its first group gives."""
        assert self.part == VALUE or len(groups) == 1
        b, vector_bytes, shuffle = self.b, 4 * LANES, SHUFFLES[best_shuffle(TRIPLE, FEATURES)]
        lines = b.add(self.source.book, b.mul(first_group, I64(BOOK_LINES * vector_bytes)))
        first_byte = b.lshr(b.zext(b.load(pointer(b, lines, I32, FIRST_BITS * vector_bytes)), I64), I64(3))
        picks, masks, factors, offsets = (
            emit_load(b, FLOAT32, lines, line * vector_bytes) for line in (PICKS, MASKS, FACTORS, OFFSETS)
        )

        def load_group(row: Row, group: int) -> Any:
            start = pointer(b, b.add(row.address, first_byte), ir.VectorType(I8, 16), group * LANES * MEAN_BITS // 8)
            picked = shuffle.look_up_in(b, b.load(start, align=1), b.bitcast(picks, WORDS))
            codes = b.or_(b.and_(picked, b.bitcast(masks, WORDS)), b.bitcast(constant(1.0), WORDS))
            rest = emit_fma(b, b.bitcast(codes, FLOATS), factors, offsets)
            centres = b.add(lines, b.mul(row.centre, I64(vector_bytes)))
            centre = emit_load(b, FLOAT32, centres, (group * BOOK_LINES + FIRST_CENTRE) * vector_bytes)
            return emit_fma(b, rest, row.scale, centre)

        return lambda row: [load_group(row, group) for group in groups]


def listed(b: Any, addresses: Any, index: Any) -> Any:
    """Load element `index` of an array of addresses."""
    return b.load(pointer(b, addresses, I64, b.mul(index, I64(8))))
