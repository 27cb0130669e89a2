"""Whatever a replica publishes, the index stays whole and the readers raise only what their callers expect."""

import asyncio
import random
from contextlib import suppress

import pytest
from msgspec.msgpack import encode

from kvell.router import PrefixIndex
from kvell.router.policy import Policy
from kvell.router.proxy.snapshot import read_batches, read_header
from tests.support.mutation import damage_bytes, damage_value

PROMPT = list(range(16))
STORED = {"type": "BlockStored", "block_hashes": [1, 2], "parent_block_hash": None, "token_ids": PROMPT[:8]}
STORED |= {"block_size": 4, "lora_id": None, "medium": "GPU", "lora_name": None, "extra_keys": None, "group_idx": 0}
EVENTS = [
    STORED,
    list(STORED.values()),
    STORED | {"block_hashes": [3, bytes(32)], "parent_block_hash": 2, "token_ids": PROMPT[8:]},
    STORED | {"lora_name": "a", "extra_keys": [["a", "salt"], ["a", ["image", 0]]], "kv_cache_spec_kind": "mamba"},
    STORED | {"token_ids": [[token, token + 1] for token in range(8)], "cache_salt": "salt"},
    STORED | {"token_ids": [], "medium": "CPU"},
    {"type": "BlockRemoved", "block_hashes": [1, 3], "medium": "GPU", "group_idx": 0},
    ["BlockRemoved", [2], "CPU"],
    ["AllBlocksCleared"],
]


@pytest.mark.parametrize("seed", range(3))
def test_damaged_batches_leave_an_index_that_answers_and_empties(seed):
    rng, index = random.Random(seed), PrefixIndex()
    policy, hits = Policy(index), 0
    for _ in range(1000):
        batch = [0.0, rng.choices(EVENTS, k=3), 0]
        for _ in range(rng.randrange(4)):
            batch = damage_value(rng, batch)
        index.apply(rng.choice("ab"), damage_bytes(rng, encode(batch)) if rng.random() < 0.3 else encode(batch))
        booking = policy.route([*PROMPT, 0], "ab")
        assert 0 <= booking.cached_tokens <= 16 and 0 <= index.get_layer_prefix_hit_rate("a", PROMPT) <= 1
        hits += booking.cached_tokens > 0
        booking.abort()
        if rng.random() < 0.01:
            policy.drop("a")
            policy.drop("b")
            assert len(index) == 0
    assert hits and index.skipped


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_snapshot_is_read_or_refused(seed):
    async def read(data):
        stream = asyncio.StreamReader()
        stream.feed_data(data)
        stream.feed_eof()
        assert (await read_header(stream)).seq >= 0
        return [batch async for batch in read_batches(stream)]

    async def main():
        rng, header, batches = random.Random(seed), {"epoch": "a", "seq": 1}, [encode([0.0, EVENTS, 0]), b"a"]
        assert await read(b"".join(map(encode, [header, *batches]))) == batches
        for _ in range(200):
            data = encode(rng.choice([header, damage_value(rng, header)])) + encode(b"a batch") + encode(bytes(20))
            with suppress(ValueError, EOFError):
                await read(damage_bytes(rng, data))

    asyncio.run(main())


def test_a_node_cannot_open_caches_without_end():
    index = PrefixIndex()
    for number in range(2000):
        index.apply("a", encode([0.0, [STORED], number]))
        index.apply("b", encode([0.0, [STORED | {"group_idx": number}], 0]))
    assert index.skipped == {"too_many_caches": 2 * (2000 - 256)}
