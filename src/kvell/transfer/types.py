"""The values that callers pass and get back. They are checked by the calls that take them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class LlmRole(IntEnum):
    """A label: an endpoint of any role may listen, link, pull and push."""

    PROMPT = 1
    DECODER = 2
    MIX = 3


class Placement(IntEnum):
    """A label: where a tensor lives is read from the tensor."""

    HOST = 0
    DEVICE = 1


class DataType(IntEnum):
    """LLM-DataDist's element types, without their prefix `DT_`."""

    FLOAT = 0
    FLOAT16 = 1
    INT8 = 2
    INT32 = 3
    UINT8 = 4
    INT16 = 6
    UINT16 = 7
    UINT32 = 8
    INT64 = 9
    UINT64 = 10
    DOUBLE = 11
    BOOL = 12
    STRING = 13
    DUAL_SUB_INT8 = 14
    DUAL_SUB_UINT8 = 15
    COMPLEX64 = 16
    COMPLEX128 = 17
    QINT8 = 18
    QINT16 = 19
    QINT32 = 20
    QUINT8 = 21
    QUINT16 = 22
    RESOURCE = 23
    STRING_REF = 24
    DUAL = 25
    VARIANT = 26
    BF16 = 27
    UNDEFINED = 28
    INT4 = 29
    UINT1 = 30
    INT2 = 31
    UINT2 = 32
    COMPLEX32 = 33
    HIFLOAT8 = 34
    FLOAT8_E5M2 = 35
    FLOAT8_E4M3FN = 36
    FLOAT8_E8M0 = 37
    FLOAT6_E3M2 = 38
    FLOAT6_E2M3 = 39
    FLOAT4_E2M1 = 40
    FLOAT4_E1M2 = 41


@dataclass(frozen=True)
class CacheDesc:
    """`num_tensors` tensors of one type and shape. Dimension 0 counts rows, which serve as batch slots or as blocks."""

    num_tensors: int
    data_type: DataType
    shape: Sequence[int]
    placement: Placement = Placement.DEVICE


@dataclass(frozen=True, eq=False)
class Cache:
    """Memory that an endpoint holds under `cache_id`. `tensors` are the registered objects, or allocated arrays."""

    cache_id: int
    tensors: Sequence[Any] = field(repr=False)
    cache_desc: CacheDesc


@dataclass(frozen=True)
class CacheIndex:
    """A peer's cache, and a row of it."""

    cluster_id: int
    cache_id: int
    batch_index: int = 0


@dataclass(frozen=True)
class IpInfo:
    ip: str
    port: int = 0


@dataclass(frozen=True)
class ClusterInfo:
    """A peer. Linking needs its one address; a local address, if given, is the one to connect from."""

    remote_cluster_id: int
    remote_role_type: int = 0
    local_ip_infos: Sequence[IpInfo] = ()
    remote_ip_infos: Sequence[IpInfo] = ()


@dataclass(frozen=True)
class KvCacheExtParam:
    """The layers to move, as inclusive ranges of equal length. (-1, -1) on both sides means all tensors."""

    src_layer_range: tuple[int, int] = (-1, -1)
    dst_layer_range: tuple[int, int] = (-1, -1)
    tensor_num_per_layer: int = 2


@dataclass(frozen=True)
class RegisterCfg:
    """Carries nothing, as in LLM-DataDist."""
