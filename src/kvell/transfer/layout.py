"""What a `CacheDesc` means in bytes."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvell.transfer import checks
from kvell.transfer.status import invalid
from kvell.transfer.types import CacheDesc, DataType, Placement

_NAMES_BY_BITS = {
    1: "UINT1",
    2: "INT2 UINT2",
    4: "INT4 FLOAT4_E2M1 FLOAT4_E1M2",
    6: "FLOAT6_E3M2 FLOAT6_E2M3",
    8: "INT8 UINT8 BOOL DUAL_SUB_INT8 DUAL_SUB_UINT8 QINT8 QUINT8 HIFLOAT8 FLOAT8_E5M2 FLOAT8_E4M3FN FLOAT8_E8M0",
    16: "FLOAT16 INT16 UINT16 QINT16 QUINT16 BF16",
    32: "FLOAT INT32 UINT32 QINT32 COMPLEX32",
    40: "DUAL",
    64: "INT64 UINT64 DOUBLE COMPLEX64",
    128: "COMPLEX128",
}
_BITS = {DataType[name]: bits for bits, names in _NAMES_BY_BITS.items() for name in names.split()}

# Whole-byte types that are not listed are allocated as unsigned integers of their width.
_NUMPY_TYPES = {
    DataType.BOOL: "?",
    DataType.INT8: "i1",
    DataType.QINT8: "i1",
    DataType.INT16: "i2",
    DataType.QINT16: "i2",
    DataType.INT32: "i4",
    DataType.QINT32: "i4",
    DataType.INT64: "i8",
    DataType.FLOAT16: "f2",
    DataType.FLOAT: "f4",
    DataType.DOUBLE: "f8",
    DataType.COMPLEX64: "c8",
    DataType.COMPLEX128: "c16",
}


@dataclass(frozen=True)
class Layout:
    """A checked description."""

    num_tensors: int
    data_type: DataType
    shape: tuple[int, ...]
    stride: int  # bytes in a row

    @classmethod
    def of(cls, desc: CacheDesc) -> "Layout":
        checks.instance("desc", desc, CacheDesc)
        checks.member("placement", desc.placement, Placement)
        num_tensors = checks.integer("num_tensors", desc.num_tensors, 1, checks.MAX_TENSORS)
        data_type = checks.member("data_type", desc.data_type, DataType)
        if data_type not in _BITS:
            raise invalid(f"{data_type.name} is not plain data of a fixed size, so it cannot be moved")
        shape = tuple(checks.integer("each side of shape", side, 1) for side in checks.items("shape", desc.shape))
        checks.integer("the rank of shape", len(shape), 1, 31)
        stride, spare_bits = divmod(math.prod(shape[1:]) * _BITS[data_type], 8)
        if spare_bits:
            raise invalid(f"rows of {data_type.name} {list(shape)} do not end on a byte boundary; pad them")
        checks.integer("the size of a tensor", shape[0] * stride)
        return cls(num_tensors, data_type, shape, stride)

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def tensor_bytes(self) -> int:
        return self.rows * self.stride

    def zeros(self) -> NDArray[Any]:
        bits = _BITS[self.data_type]
        if bits not in (8, 16, 32, 64, 128):
            return np.zeros((self.rows, self.stride), np.uint8)
        return np.zeros(self.shape, _NUMPY_TYPES.get(self.data_type, f"u{bits // 8}"))
