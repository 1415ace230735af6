"""Hand compiled code a whole tree of arrays and numbers as one pointer.

Numba passes a tuple by value and counts references to every array in it, at every call. For an agent's thirty
arrays that multiplies both the compile time and the time per step several times over. `Packed` writes the addresses,
shapes and numbers into one block instead. Compiled code reads it like the tuple, a field at a time, uncounted.
"""

import functools
import hashlib
import struct
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import NativeValue, lower_getattr_generic, models, register_model, unbox

from sbq_torch.errors import InputError

from .internals import type_attributes

_WORD = ir.IntType(64)


class Packed:
    """A NamedTuple of numbers, C-contiguous arrays and further tuples. It keeps the arrays alive.

    Compiled code reads its fields by name. It must not keep one of its arrays, or return one to Python.
    """

    def __init__(self, value: tuple) -> None:
        words: list[int] = []
        self._numba_type_ = _lay_out(value, words)
        self.value: Any = value
        self._block = np.array(words, dtype=np.int64)
        self.address = self._block.ctypes.data

    def __reduce__(self) -> tuple:
        return Packed, (self.value,)  # a copy needs addresses of its own


class _PackedType(types.Type):
    def __init__(self, title: str, names: tuple[str, ...], members: tuple[types.Type, ...]) -> None:
        self.names, self.types = names, members
        super().__init__(f"{title}_{hashlib.sha256(repr((names, members)).encode()).hexdigest()[:16]}")


_packed_type = functools.cache(_PackedType)
_array_type = functools.cache(lambda dtype, ndim: types.Array(numba.from_dtype(dtype), ndim, "C"))


def _lay_out(value: Any, words: list[int], field: str = "") -> types.Type:
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None)
        members = tuple(_lay_out(member, words, names[at] if names else field) for at, member in enumerate(value))
        return types.Tuple(members) if names is None else _packed_type(type(value).__name__, names, members)
    if isinstance(value, np.ndarray) and value.flags.c_contiguous:
        words += [value.ctypes.data, *value.shape]
        return _array_type(value.dtype, value.ndim)
    if isinstance(value, float | np.floating):
        words += struct.unpack("q", struct.pack("d", value))
        return types.float64
    if isinstance(value, int | np.integer | np.bool_):
        words.append(int(value))
        return types.boolean if isinstance(value, bool | np.bool_) else types.int64
    raise InputError(
        f"the field {field} holds a {type(value).__name__}, but compiled code takes numbers, C-contiguous arrays and "
        "tuples of them; pass a buffer as its .numpy()"
    )


def _width(*kinds: Any) -> int:
    """The words that values of these types take."""
    return sum(
        _width(*kind.types) if isinstance(kind, _PackedType | types.BaseTuple) else 1 + getattr(kind, "ndim", 0)
        for kind in kinds
    )


def _load(context: Any, builder: Any, member: Any, block: Any, offset: int) -> Any:
    def word(number: int = 0) -> Any:
        value = builder.load(builder.gep(block, [_WORD(offset + number)]))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that it can leave a loop
        return value

    if isinstance(member, _PackedType):
        return builder.gep(block, [_WORD(offset)])
    if isinstance(member, types.BaseTuple):
        offsets = [offset + _width(*member.types[:position]) for position in range(len(member))]
        items = [_load(context, builder, item, block, at) for item, at in zip(member, offsets, strict=True)]
        return context.make_tuple(builder, member, items)
    if not isinstance(member, types.Array):
        if member == types.float64:
            return builder.bitcast(word(), ir.DoubleType())
        return builder.icmp_signed("!=", word(), _WORD(0)) if member == types.boolean else word()
    array = context.make_array(member)(context, builder)
    shape = [word(1 + axis) for axis in range(member.ndim)]
    strides = [_WORD(context.get_abi_sizeof(context.get_data_type(member.dtype)))]
    for length in reversed(shape):
        strides.insert(0, builder.mul(strides[0], length))
    data = builder.inttoptr(word(), array.data.type)
    context.populate_array(array, data=data, shape=shape, strides=strides[1:], itemsize=strides[-1], meminfo=None)
    return array._getvalue()


@register_model(_PackedType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _PackedType) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(_PackedType)
def _unbox(_kind: _PackedType, packed: Any, c: Any) -> NativeValue:
    address = c.pyapi.object_getattr_string(packed, "address")
    pointer = c.builder.inttoptr(c.pyapi.long_as_longlong(address), _WORD.as_pointer())
    c.pyapi.decref(address)
    return NativeValue(pointer)


type_attributes(_PackedType, lambda kind, name: kind.types[kind.names.index(name)] if name in kind.names else None)


@lower_getattr_generic(_PackedType)
def _field(context: Any, builder: Any, kind: _PackedType, block: Any, name: str) -> Any:
    position = kind.names.index(name)
    return _load(context, builder, kind.types[position], block, _width(*kind.types[:position]))
