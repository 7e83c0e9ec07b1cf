"""Compiles each format's integer product when a model first needs it, and lets kernels call it.

Numba compiles a function again inside every function that calls it. A product is therefore called by its address.
"""

import functools
from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic

from kvkeep.backends.cpu.dots import DOTS, best_dots
from kvkeep.backends.cpu.integer_tiles import PRODUCT, Product
from kvkeep.backends.cpu.memory import INT, VOID, primitive
from kvkeep.backends.cpu.shuffles import SHUFFLES, best_shuffle
from kvkeep.backends.cpu.sources import SOURCES_HASH
from kvkeep.backends.cpu.target import FEATURES, READS_ONE_STREAM, TRIPLE
from kvkeep.backends.formats import FORMATS, Format

INSTRUCTIONS, SHUFFLE = best_dots(TRIPLE, FEATURES), best_shuffle(TRIPLE, FEATURES)


@intrinsic(prefer_literal=True)
def _product(context: Any, kind: Any, arguments: Any) -> Any:
    """The product of the format `FORMATS[kind]`, as a kernel's built-in. `kind` must be a constant."""

    def generate(context: Any, b: Any, signature: Any, values: Any) -> Any:
        product = Product(FORMATS[kind.literal_value], DOTS[INSTRUCTIONS], SHUFFLES[SHUFFLE], READS_ONE_STREAM)
        b.call(product.define(b.module), cgutils.unpack_tuple(b, values[1]))
        return context.get_dummy_value()

    return VOID(kind, arguments), generate


@functools.cache
def compile_product(form: Format) -> Any:
    """Compile one format's product, or load it from Numba's cache. `times_blocks` takes the result's `address`."""
    kind, key = FORMATS.index(form), f"{INSTRUCTIONS} {SOURCES_HASH}"

    def product(count: int, sums: int, left: int, left_stride: int, panel: int, strip_stride: int, depth: int) -> None:
        if len(key) > 0:  # always true; it puts `key` in the closure
            _product(kind, (count, sums, left, left_stride, panel, strip_stride, depth))

    # The name picks the cache's files. Two processes that added different formats to one index could mix them up.
    product.__qualname__ = f"times_{form.name}"
    return numba.cfunc(VOID(*[INT] * len(PRODUCT.args)), cache=True)(product)


@primitive(VOID, *[INT] * 8)
def times_blocks(b: Any, product: Any, *arguments: Any) -> None:
    """Call the compiled product at the address `product`."""
    b.call(b.inttoptr(product, PRODUCT.as_pointer()), arguments)
