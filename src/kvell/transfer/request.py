"""A pull or a push: how the caller words it, how it travels, and how the cache's owner checks it."""

import struct
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from kvell.transfer import checks
from kvell.transfer.checks import Indexes
from kvell.transfer.memory import Region, Spans
from kvell.transfer.status import Status, invalid
from kvell.transfer.types import DataType, KvCacheExtParam
from kvell.transfer.wire import WireError, unpack

# push, fit, data type, first tensor, tensors, tensors per layer, timeout, cache id, stride, size; then the rows
_FIELDS = struct.Struct("<BBBHHHIqqq")
MAX_REQUEST = _FIELDS.size + 8 * checks.MAX_BLOCKS


class Fit(IntEnum):
    """How the owner's rows must relate to the caller's."""

    EQUAL = 0  # whole rows of the same stride
    PREFIX = 1  # the first `size` bytes of one row
    CUT = 2  # one whole row, which ends within the last of the caller's rows


@dataclass(frozen=True)
class Request:
    """`cache_id`, `tensors` and `rows` are the owner's. The rest describes the caller's side."""

    push: bool
    fit: Fit
    data_type: DataType
    tensors: range
    per_layer: int  # 0 where `tensors` must be all that the cache has
    timeout_ms: int
    cache_id: int
    stride: int
    size: int  # bytes in each tensor
    rows: Indexes

    def encode(self) -> bytes:
        what = self.push, self.fit, self.data_type, self.tensors.start, len(self.tensors), self.per_layer
        fields = _FIELDS.pack(*what, self.timeout_ms, self.cache_id, self.stride, self.size)
        return fields + self.rows.astype("<i8").tobytes()

    @classmethod
    def decode(cls, body: bytes) -> "Request":
        """Refuses what no endpoint would send. Whether it suits the cache is for `locate`."""
        fields = unpack(_FIELDS, body[: _FIELDS.size])
        push, fit, data_type, first, count, per_layer, timeout_ms, cache_id, stride, size = fields
        try:
            rows = np.frombuffer(body, "<i8", offset=_FIELDS.size).astype(np.int64)
            fit, data_type = Fit(fit), DataType(data_type)
        except ValueError as error:
            raise WireError(f"a malformed request ({error})") from None
        shaped = size == len(rows) * stride if fit == Fit.EQUAL else len(rows) == 1 and not push
        if not shaped or push > 1 or min(count, stride, size, timeout_ms) < 1 or timeout_ms > checks.MAX_TIMEOUT_MS:
            raise WireError("a malformed request")
        tensors = range(first, first + count)
        return cls(bool(push), fit, data_type, tensors, per_layer, timeout_ms, cache_id, stride, size, rows)

    def locate(self, region: Region) -> Spans:
        """The owner's bytes, if all of the request lies within them."""
        layout = region.layout
        if self.data_type != layout.data_type:
            raise invalid(f"the cache holds {layout.data_type.name}, not {self.data_type.name}")
        _check_tensors(self.tensors, self.per_layer, layout.num_tensors)
        size = layout.stride if self.fit == Fit.CUT else self.size
        if self.fit == Fit.EQUAL and self.stride != layout.stride:
            raise invalid(f"the cache's rows have {layout.stride} bytes, not {self.stride}")
        if self.fit == Fit.PREFIX and size > layout.stride:
            raise invalid(f"the cache's rows have {layout.stride} bytes, so {size} do not fit")
        if not self.allows(size):
            raise invalid(f"a row of {size} bytes makes {-(-size // self.stride)} blocks; list exactly that many")
        if self.push:
            region.check_writable()
        region.check_rows(self.rows, Status.PARAM_INVALID if self.push else Status.KV_CACHE_NOT_EXIST)
        return region.spans(self.tensors, self.rows, size)

    def allows(self, size: int) -> bool:
        """Whether the caller's rows take that many bytes."""
        return max(0, self.size - self.stride) < size <= self.size if self.fit == Fit.CUT else size == self.size


def select_tensors(ext: KvCacheExtParam | None, push: bool, num_tensors: int) -> tuple[range, range, int]:
    """The caller's tensors, the owner's, and `Request.per_layer`."""
    ext = KvCacheExtParam() if ext is None else checks.instance("ext", ext, KvCacheExtParam)
    per_layer = checks.integer("tensor_num_per_layer", ext.tensor_num_per_layer, 1, checks.MAX_TENSORS)
    src = _layers("src_layer_range", ext.src_layer_range, per_layer)
    dst = _layers("dst_layer_range", ext.dst_layer_range, per_layer)
    if src is None and dst is None:
        return range(num_tensors), range(num_tensors), 0
    if src is None or dst is None or len(src) != len(dst):
        raise invalid("src_layer_range and dst_layer_range must both be set, and be equally long")
    local, remote = (src, dst) if push else (dst, src)
    _check_tensors(local, per_layer, num_tensors)
    return local, remote, per_layer


def _layers(name: str, given: tuple[int, int], per_layer: int) -> range | None:
    ends = [checks.integer(name, end, -1, checks.MAX_TENSORS - 1) for end in checks.items(name, given)]
    if ends == [-1, -1]:
        return None
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
        raise invalid(f"{name} must be (first, last) or (-1, -1), not {given}")
    return range(ends[0] * per_layer, (ends[1] + 1) * per_layer)


def _check_tensors(tensors: range, per_layer: int, num_tensors: int) -> None:
    if not per_layer:
        if tensors != range(num_tensors):
            raise invalid(f"the cache has {num_tensors} tensors, not {len(tensors)}; give layer ranges")
    elif num_tensors % per_layer:
        raise invalid(f"the cache's {num_tensors} tensors do not make layers of {per_layer}")
    elif tensors.stop > num_tensors:
        raise invalid(f"the layer range ends beyond the cache's {num_tensors // per_layer} layers")
