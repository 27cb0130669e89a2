"""Decodes the KV events that Kvell, vLLM and SGLang publish. An event says where a block is, whatever put it there."""

from __future__ import annotations

from array import array
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import msgspec


class Layer(StrEnum):
    """Where a node keeps a block, fastest first."""

    GPU = "gpu"
    CPU = "cpu"
    SSD = "ssd"


_LAYERS = {
    "gpu": Layer.GPU,
    **dict.fromkeys(("cpu", "cpu_pinned"), Layer.CPU),
    **dict.fromkeys(("storage", "shared_storage", "disk", "ssd"), Layer.SSD),
}


def layer_of(medium: str | None) -> Layer | None:
    return Layer.GPU if medium is None else _LAYERS.get(medium.lower())


class Stored(NamedTuple):
    engine_hashes: list[int]
    parent: int | None  # an engine hash
    tokens: bytes  # uint32, for all the blocks; may be empty
    block_size: int
    medium: str | None = None
    group: int | None = None
    kind: str | None = None  # of the group's attention
    adapter: str | None = None
    salt: str | None = None
    extras: list[bytes] | None = None  # for each block, what else decides its contents; None if the event does not say
    needs_snapshots: bool = False  # the node can resume only after a block that has one


class Snapshotted(NamedTuple):
    """A recurrent state after each of these blocks has come or gone."""

    engine_hashes: list[int]
    medium: str | None
    stored: bool


class Removed(NamedTuple):
    engine_hashes: list[int]
    medium: str | None = None
    group: int | None = None


class Cleared(NamedTuple):
    pass


class Skipped(NamedTuple):
    reason: str


Event = Stored | Removed | Snapshotted | Cleared | Skipped


class Batch(NamedTuple):
    events: list[Event]
    rank: int = 0


_Hash = int | bytes
_Count = Annotated[int, msgspec.Meta(ge=0)]


class _WireStored(msgspec.Struct):
    """The fields are in the order of the array encoding."""

    block_hashes: list[_Hash]
    parent_block_hash: _Hash | None = None
    token_ids: list[int | tuple[int, int]] | None = None
    block_size: _Count | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: _Count | None = None
    kv_cache_spec_kind: str | None = None


class _WireRemoved(msgspec.Struct):
    block_hashes: list[_Hash]
    medium: str | None = None
    group_idx: _Count | None = None


class _WireBatch(msgspec.Struct, array_like=True):
    ts: Any
    events: list[msgspec.Raw]  # each is decoded by itself, so that a bad one loses no other
    rank: int | None = None


_BATCH = msgspec.msgpack.Decoder(_WireBatch)
_BAD_INPUT = (msgspec.MsgspecError, ValueError, TypeError, OverflowError, RecursionError)


def decode(payload: bytes) -> Batch:
    """Never raises: whatever cannot be read becomes a `Skipped`."""
    try:
        batch = _BATCH.decode(payload)
    except _BAD_INPUT:
        return Batch([Skipped("bad_batch")])
    return Batch([_event(raw) for raw in batch.events], batch.rank or 0)


def _event(raw: msgspec.Raw) -> Event:
    try:
        match fields := msgspec.msgpack.decode(raw):
            case {"type": "BlockStored" | "BlockRemoved", "locality": str(place)} if place.upper() == "REMOTE":
                return Skipped("remote")
            case {"type": "BlockStored" | "BlockRemoved" as kind, "snapshot_group": int(group)} if (
                fields.get("group_idx") == group
            ):
                hashes, medium, _ = _removed(msgspec.convert(fields, _WireRemoved))
                return Snapshotted(hashes, medium, kind == "BlockStored")
            case {"type": "BlockStored"}:
                salt = msgspec.convert(fields.get("cache_salt"), str | None)
                return _stored(msgspec.convert(fields, _WireStored), salt)._replace(
                    needs_snapshots="snapshot_group" in fields
                )
            case ["BlockStored", *values]:
                return _stored(msgspec.convert(_named(_WireStored, values), _WireStored), None)
            case {"type": "BlockRemoved"}:
                return _removed(msgspec.convert(fields, _WireRemoved))
            case ["BlockRemoved", *values]:
                return _removed(msgspec.convert(_named(_WireRemoved, values), _WireRemoved))
            case {"type": "AllBlocksCleared"} | ["AllBlocksCleared", *_]:
                return Cleared()
            case {"type": str()} | [str(), *_]:
                return Skipped("unknown_type")
    except _BAD_INPUT:
        pass
    return Skipped("bad_event")


def _named(shape: type[msgspec.Struct], values: list[Any]) -> dict[str, Any]:
    return dict(zip(shape.__struct_fields__, values, strict=False))


def _stored(wire: _WireStored, salt: str | None) -> Stored:
    parent = None if wire.parent_block_hash is None else _normal(wire.parent_block_hash)
    adapter = wire.lora_name or (f"\0{wire.lora_id}" if wire.lora_id else None)  # an id must not pass for a name
    extras = None
    if wire.extra_keys:
        keys = [list(block or ()) for block in wire.extra_keys]
        for block in keys:
            if block and block[0] == wire.lora_name:
                del block[0]
        if parent is None and keys[0] and isinstance(keys[0][-1], str):
            salt = keys[0].pop()
        extras = [msgspec.msgpack.encode(block) if block else b"" for block in keys]
    return Stored(
        [_normal(engine_hash) for engine_hash in wire.block_hashes],
        parent,
        _token_bytes(wire.token_ids or []),
        wire.block_size or 0,
        wire.medium,
        wire.group_idx,
        wire.kv_cache_spec_kind,
        adapter,
        salt,
        extras,
    )


def _removed(wire: _WireRemoved) -> Removed:
    return Removed([_normal(engine_hash) for engine_hash in wire.block_hashes], wire.medium, wire.group_idx)


def _normal(engine_hash: _Hash) -> int:
    """One stream may name a block by its digest, and by the digest's low 64 bits."""
    return engine_hash % 2**64 if isinstance(engine_hash, int) else int.from_bytes(engine_hash[-8:], "big")


def _token_bytes(token_ids: list[Any]) -> bytes:
    if token_ids and isinstance(token_ids[0], tuple):  # bigram keys: each token with the one after it
        token_ids = [token for token, _ in token_ids]
    return array("I", token_ids).tobytes()
