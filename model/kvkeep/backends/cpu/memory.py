"""Raw memory for kernels: scalars, records and atomic counters at byte addresses.

Kernels take addresses instead of arrays because Numba counts references to arrays with atomic operations, and
because one step reads the caches of many sessions.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
INT, FLOAT, VOID = types.int64, types.float32, types.void

kernel = numba.njit(nogil=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def primitive(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a kernel's built-in out of a function that takes an LLVM builder and the arguments' values."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = emit(builder, *arguments)
            return context.get_dummy_value() if result is VOID else value

        def typer(*given: Any) -> Any:
            return result(*parameters), generate

        # Numba reads the number of arguments from the signature of the function that it is given.
        names = ["context", *(f"argument{index}" for index in range(len(parameters)))]
        signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
        typer.__name__, typer.__dict__["__signature__"] = emit.__name__, signature
        return intrinsic(typer)

    return define


def pointer(b: Any, address: Any, kind: Any, offset: Any = 0) -> Any:
    """A pointer to `kind`, `offset` bytes after `address`."""
    start = b.inttoptr(address, I8.as_pointer())
    return b.bitcast(b.gep(start, [I64(offset) if isinstance(offset, int) else offset]), kind.as_pointer())


def call(b: Any, name: str, result: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), arguments)


def emit_prefetch(b: Any, address: Any, offset: Any = 0, into_l1: bool = False) -> None:
    locality = I32(3 if into_l1 else 2)
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer(b, address, I8, offset), I32(0), locality, I32(1))


def record_reader(dtype: np.dtype[Any]) -> Any:
    """A built-in `(address, index)` that gives that record of an array of `dtype`."""

    def record_at(b: Any, address: Any, index: Any) -> Any:
        return pointer(b, address, ir.ArrayType(I8, dtype.itemsize), b.mul(index, I64(dtype.itemsize)))

    return primitive(numba.from_dtype(dtype), INT, INT)(record_at)


@primitive(VOID, INT)
def prefetch(b: Any, address: Any) -> None:
    emit_prefetch(b, address)


@primitive(INT, INT, INT)
def get_int(b: Any, address: Any, index: Any) -> Any:
    return b.load(pointer(b, address, I64, b.mul(index, I64(8))))


@primitive(VOID, INT, INT, INT)
def set_int(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, pointer(b, address, I64, b.mul(index, I64(8))))


@primitive(VOID, INT, INT, INT)
def set_int32(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(b.trunc(value, I32), pointer(b, address, I32, b.mul(index, I64(4))))


@primitive(FLOAT, INT, INT)
def get_float(b: Any, address: Any, index: Any) -> Any:
    return b.load(pointer(b, address, F32, b.mul(index, I64(4))), align=1)


@primitive(VOID, INT, INT, FLOAT)
def set_float(b: Any, address: Any, index: Any, value: Any) -> None:
    b.store(value, pointer(b, address, F32, b.mul(index, I64(4))), align=1)


@primitive(VOID, INT, INT, INT)
def copy_bytes(b: Any, target: Any, source: Any, count: Any) -> None:
    cgutils.raw_memcpy(b, pointer(b, target, I8), pointer(b, source, I8), count, 1)


@primitive(VOID, INT, INT)
def zero_bytes(b: Any, target: Any, count: Any) -> None:
    cgutils.memset(b, pointer(b, target, I8), count, 0)


@primitive(INT, INT)
def atomic_get(b: Any, address: Any) -> Any:
    return b.load_atomic(pointer(b, address, I64), "seq_cst", 8)


@primitive(INT, INT, INT)
def atomic_add(b: Any, address: Any, amount: Any) -> Any:
    """Gives the value before."""
    return b.atomic_rmw("add", pointer(b, address, I64), amount, "seq_cst")


@primitive(VOID)
def yield_cpu(b: Any) -> None:
    call(b, "sched_yield", I32)
