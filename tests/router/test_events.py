"""The decoder, on what each engine and release sends."""

import random
from array import array

import pytest
from msgspec.msgpack import encode

from kvell.router.events import Cleared, Layer, Removed, Skipped, Stored, decode, layer_of

STORE = {
    "type": "BlockStored",
    "block_hashes": [1, 2],
    "parent_block_hash": None,
    "token_ids": [5, 6, 7, 8],
    "block_size": 2,
    "lora_id": None,
    "medium": "GPU",
    "lora_name": None,
}
STORED = Stored([1, 2], None, array("I", [5, 6, 7, 8]).tobytes(), 2, "GPU")


def one(event):
    (decoded,) = decode(encode([0.0, [event]])).events
    return decoded


def test_maps_and_arrays_say_the_same():
    assert one(STORE) == one(list(STORE.values())) == STORED
    removal = {"type": "BlockRemoved", "block_hashes": [1], "medium": "cpu", "group_idx": 2}
    assert one(removal) == one(list(removal.values())) == Removed([1], "cpu", 2)
    assert isinstance(one({"type": "AllBlocksCleared"}), Cleared) and isinstance(one(["AllBlocksCleared"]), Cleared)


def test_an_array_may_end_early_and_either_form_may_say_more():
    assert one(list(STORE.values())[:6]) == STORED._replace(medium=None)
    assert one([*STORE.values(), None, None, None, None, "later", {"fields": 1}]) == STORED
    assert one(STORE | {"session_id": "s", "ownership": 3}) == STORED


@pytest.mark.parametrize(("tail", "rank"), [([], 0), ([None], 0), ([3], 3), ([3, "later"], 3)])
def test_the_rank_is_optional(tail, rank):
    assert decode(encode([1.5, [STORE], *tail])) == ([STORED], rank)


def test_digests_and_signed_ints_become_the_low_64_bits():
    rng = random.Random(0)
    for _ in range(200):
        digest = rng.randbytes(rng.choice([8, 16, 32]))
        low = int.from_bytes(digest[-8:], "big")
        signed = int.from_bytes(digest[-8:], "big", signed=True)
        event = one(STORE | {"block_hashes": [digest, low, signed], "parent_block_hash": digest})
        assert event.engine_hashes == [low] * 3 and event.parent == low


def test_bigrams_give_their_first_tokens():
    assert one(STORE | {"token_ids": [[5, 6], [6, 7], [7, 8], [8, 9]]}) == STORED


def test_the_salt_and_the_adapter_are_told_from_other_extra_keys():
    event = one(STORE | {"lora_name": "a", "extra_keys": [["a", "salt"], ["a", ["image", 3]]]})
    assert (event.adapter, event.salt, [bool(extra) for extra in event.extras]) == ("a", "salt", [False, True])
    assert one(STORE | {"cache_salt": "salt"}).salt == "salt"
    later = one(STORE | {"parent_block_hash": 9, "extra_keys": [["image"], None]})
    assert later.salt is None and later.extras[0]


def test_media():
    names = {None: "gpu", "GPU": "gpu", "cpu": "cpu", "CPU_PINNED": "cpu", "EXTERNAL": None}
    names |= dict.fromkeys(["STORAGE", "SHARED_STORAGE", "Disk", "SSD"], "ssd")
    assert {medium: layer_of(medium) for medium in names} == names
    assert [layer.value for layer in Layer] == ["gpu", "cpu", "ssd"]


@pytest.mark.parametrize(
    "bad",
    [
        None,
        [],
        {},
        ["BlockStored"],
        {"type": "BlockRemoved", "block_hashes": 1},
        STORE | {"block_hashes": [None]},
        STORE | {"token_ids": [-1, 0, 0, 0]},
        STORE | {"token_ids": [1, [2, 3]]},
        STORE | {"token_ids": [[2, 3], 1]},
        STORE | {"block_size": -2},
        STORE | {"medium": 1},
    ],
)
def test_a_bad_event_loses_no_other(bad):
    events = decode(encode([0.0, [STORE, bad, ["BlockMoved", 1], STORE]])).events
    assert events == [STORED, Skipped("bad_event"), Skipped("unknown_type"), STORED]


@pytest.mark.parametrize("payload", [b"", b"\xc1", encode({}), encode([0.0]), encode([0.0, [STORE]])[:-3]])
def test_a_bad_batch_is_one_skip(payload):
    assert decode(payload).events == [Skipped("bad_batch")]
