"""Pulls, pushes and copies against plain NumPy indexing."""

import mmap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from kvell.transfer import CacheDesc, CacheIndex, DataType, KvCacheExtParam, Status, memory
from kvell.transfer.layout import Layout
from tests.transfer.support import DESC, fails, noise


def held(endpoint, desc=DESC, seed=0):
    data = noise(desc, seed)
    cache = endpoint.register_kv_cache(desc, data)
    return data, cache, CacheIndex(endpoint.cluster_id, cache.cache_id)


def some_rows(random, rows, count):
    """Runs of neighbours, with repeats."""
    steps = np.where(random.random(count) < 0.6, 1, random.integers(0, rows, count))
    return np.cumsum(steps) % rows


def test_random_block_lists_and_layer_ranges(pair):
    random = np.random.default_rng(0)
    for case in range(150):
        caller, other = pair if random.random() < 0.5 else pair[::-1]
        per_layer, stride, count = (int(random.integers(1, top)) for top in (4, 200, 30))
        layers, rows = random.integers(1, 5, 2), random.integers(1, 40, 2)
        descs = [CacheDesc(layers[side] * per_layer, DataType.UINT8, [rows[side], stride]) for side in range(2)]
        push = random.random() < 0.5
        src, src_cache, src_index = held(caller if push else other, descs[0], 2 * case)
        dst, dst_cache, dst_index = held(other if push else caller, descs[1], 2 * case + 1)
        src_rows, dst_rows = (some_rows(random, side, count) for side in rows)
        moved = random.integers(1, layers.min() + 1)
        firsts = [random.integers(0, side - moved + 1) for side in layers]
        ext = KvCacheExtParam(*((first, first + moved - 1) for first in firsts), per_layer)
        read, written = (slice(first * per_layer, (first + moved) * per_layer) for first in firsts)
        expected, before = dst.copy(), src.copy()
        for src_row, dst_row in zip(src_rows, dst_rows, strict=True):
            expected[written, dst_row] = src[read, src_row]

        if push:
            caller.push_kv_blocks(src_cache, dst_index, src_rows, dst_rows.tolist(), ext)
        else:
            caller.pull_kv_blocks(src_index, dst_cache, src_rows.tolist(), dst_rows, ext)
        assert np.array_equal(dst, expected) and np.array_equal(src, before), case


@pytest.mark.parametrize(("tensors", "shape"), [(2, [65536, 3]), (2, [3, 3_000_001]), (240, [9, 2]), (2, [1500, 3001])])
def test_calls_larger_than_one_system_call(pair, tensors, shape):
    desc, random = CacheDesc(tensors, DataType.UINT8, shape), np.random.default_rng(0)
    (src, _, index), (dst, cache, _) = held(pair[0], desc), held(pair[1], desc, 1)
    src_rows, dst_rows = some_rows(random, shape[0], shape[0]), random.permutation(shape[0])
    pair[1].pull_kv_blocks(index, cache, src_rows, dst_rows)
    assert np.array_equal(dst[:, dst_rows], src[:, src_rows])


def test_rows_and_their_prefixes(pair):
    owner, reader = pair
    (src, _, index), (dst, cache, _) = held(owner), held(reader, seed=1)
    wide, _, wide_index = held(owner, replace(DESC, shape=[3, 50]), 2)
    expected = dst.copy()
    expected[:, 2], expected[:, 3, :7] = src[:, 5], wide[:, 2, :7]
    reader.pull_kv_cache(replace(index, batch_index=5), cache, 2)
    reader.pull_kv_cache(replace(wide_index, batch_index=2), cache, 3, size=7)
    assert np.array_equal(dst, expected)
    reader.push_kv_cache(cache, replace(index, batch_index=15), 9)
    assert np.array_equal(src[:, 15], dst[:, 9])


def test_a_row_is_cut_into_blocks(pair):
    owner, reader = pair
    (src, _, index), (dst, cache, _) = held(owner, replace(DESC, shape=[2, 50])), held(reader, seed=1)
    expected = dst.copy()
    expected[:, 7], expected[:, 3], expected[:, 4, :2] = src[:, 1, :24], src[:, 1, 24:48], src[:, 1, 48:]
    reader.pull_kv_blocks(replace(index, batch_index=1), cache, [], [7, 3, 4])
    for wrong in ([0, 1], [0, 1, 2, 3]):
        with fails(Status.PARAM_INVALID, match="makes 3 blocks"):
            reader.pull_kv_blocks(index, cache, [], wrong)
    assert np.array_equal(dst, expected)


def test_every_sized_type(pair):
    owner, reader = pair
    unsized = {DataType.STRING, DataType.STRING_REF, DataType.UNDEFINED, DataType.RESOURCE, DataType.VARIANT}
    strides = {}
    for data_type in set(DataType) - unsized:
        desc = CacheDesc(1, data_type, [3, 2, 4])
        target, stride = reader.allocate_cache(desc), Layout.of(desc).stride
        data = np.random.default_rng(0).bytes(3 * stride)
        reader.pull_kv_blocks(CacheIndex(1, owner.register_kv_cache(desc, [data]).cache_id), target, [2], [1])
        assert target.tensors[0].tobytes() == bytes(stride) + data[2 * stride :] + bytes(stride)
        strides[data_type.name] = stride
    known = {"UINT1": 1, "INT2": 2, "INT4": 4, "FLOAT6_E3M2": 6, "BF16": 16, "DUAL": 40, "COMPLEX128": 128}
    assert known.items() <= strides.items()
    for data_type in unsized:
        with fails(Status.PARAM_INVALID):
            reader.allocate_cache(CacheDesc(1, data_type, [2, 8]))


def test_refused_calls_move_nothing_and_keep_the_link(pair):
    owner, reader = pair
    (src, _, index), (dst, cache, _) = held(owner), held(reader, seed=1)

    def other(**changes):
        return CacheIndex(1, owner.allocate_cache(replace(DESC, **changes)).cache_id)

    def pull(index=index, cache=cache, src=(0,), dst=(0,), ext=()):
        return lambda: reader.pull_kv_blocks(index, cache, src, dst, KvCacheExtParam(*ext))

    frozen = [bytes(16 * 24)] * 4
    invalid = [
        *(pull(dst=rows) for rows in ([16], [-1], [], [0, 1], [0.0], [[0]], None, [2**64], [True])),
        pull(src=[-1]),
        pull(src=[], dst=[]),
        pull(src=[0] * 65537, dst=[0] * 65537),
        pull(index=replace(index, batch_index=1)),
        pull(index=replace(index, cluster_id=2)),
        pull(index=None),
        pull(cache=1),
        pull(cache=reader.register_kv_cache(DESC, frozen)),
        pull(other(num_tensors=2)),
        pull(other(num_tensors=6)),
        pull(other(data_type=DataType.INT8)),
        pull(other(shape=[16, 25])),
        pull(other(num_tensors=3), ext=[(0, 0), (0, 0)]),
        *(pull(ext=[ends, (0, 0)]) for ends in [(-1, -1), (0, 1), (2, 2), (1, 0), (-1, 0), (0,)]),
        pull(ext=[(0, 0), (2, 2)]),
        pull(ext=[(0, 0), (0, 0), 3]),
        pull(ext=[(0, 0), (0, 0), 0]),
        *(lambda size=size: reader.pull_kv_cache(index, cache, size=size) for size in (0, -2, 25)),
        lambda: reader.pull_kv_cache(other(shape=[16, 8]), cache, size=9),
        lambda: reader.pull_kv_cache(other(shape=[16, 25]), cache),
        lambda: reader.push_kv_cache(cache, index, size=8),
        lambda: reader.push_kv_blocks(cache, index, [0, 1], [0, 16]),
        lambda: reader.push_kv_blocks(cache, index, [], [0]),
        lambda: reader.push_kv_cache(cache, CacheIndex(1, owner.register_kv_cache(DESC, frozen).cache_id)),
    ]
    missing = [
        pull(replace(index, cache_id=99)),
        pull(cache=replace(cache, cache_id=-1)),
        pull(src=[0, 16], dst=[0, 1]),
    ]
    unlinked = [pull(replace(index, cluster_id=3))]
    for status, calls in (
        (Status.PARAM_INVALID, invalid),
        (Status.KV_CACHE_NOT_EXIST, missing),
        (Status.NOT_YET_LINK, unlinked),
    ):
        for call in calls:
            with fails(status):
                call()
    assert np.array_equal(src, noise()) and np.array_equal(dst, noise(seed=1))
    pull()()
    assert np.array_equal(dst[:, 0], src[:, 0])


def test_many_threads_in_both_directions(pair):
    desc = CacheDesc(2, DataType.UINT8, [16, 50_000])
    sides = [held(endpoint, desc, seed) for seed, endpoint in enumerate(pair)]

    def work(row):
        (ours, cache, _), (theirs, _, index) = sides[row % 2], sides[1 - row % 2]
        for turn in range(20):
            pair[row % 2].pull_kv_blocks(index, cache, [8 + turn % 8], [row])
            assert np.array_equal(ours[:, row], theirs[:, 8 + turn % 8])
            pair[row % 2].push_kv_blocks(cache, index, [8 + turn % 8], [row])
            assert np.array_equal(theirs[:, row], ours[:, 8 + turn % 8])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_buffers_are_free_again_once_unregistered(pair):
    owner, reader = pair
    desc = CacheDesc(1, DataType.UINT8, [4, 1024])
    with mmap.mmap(-1, 4096) as mapped:  # closing fails while any view of it lives
        mapped[:] = b"x" * 4096
        buffer = bytearray(4096)
        source, target = owner.register_kv_cache(desc, [mapped]), reader.register_kv_cache(desc, [buffer])
        reader.pull_kv_blocks(CacheIndex(1, source.cache_id), target, [0], [3])
        owner.unregister_kv_cache(source.cache_id)
    reader.unregister_kv_cache(target)
    del buffer[:3072]
    assert buffer == b"x" * 1024


@pytest.mark.parametrize("staged", [False, True])
def test_torch_tensors(pair, monkeypatch, staged):
    torch = pytest.importorskip("torch")
    if staged:  # CPU tensors then take the way of device tensors
        monkeypatch.setattr(memory, "_on_host", lambda tensor: False)
    owner, reader = pair
    desc = CacheDesc(2, DataType.BF16, [8, 3, 5])
    src, dst = torch.randn(2, 8, 3, 5).bfloat16(), torch.zeros(2, 8, 3, 5).bfloat16()
    index, cache = CacheIndex(1, owner.register_kv_cache(desc, src).cache_id), reader.register_kv_cache(desc, dst)
    reader.pull_kv_blocks(index, cache, [1, 2, 7], [5, 0, 1])
    assert torch.equal(dst[:, [5, 0, 1]], src[:, [1, 2, 7]])
    reader.copy_kv_blocks(cache, cache, [5], [[6], [7]])
    reader.push_kv_blocks(cache, index, [6, 7], [0, 4])
    assert torch.equal(src[:, [0, 4]], src[:, [1, 1]])
    for wrong in (src.transpose(2, 3), src.to("meta")):
        with fails(Status.PARAM_INVALID):
            owner.register_kv_cache(desc, wrong)


def test_neighbouring_blocks_merge():
    spans = memory.Region(Layout.of(DESC), list(noise())).spans(range(4), np.array([0, 1, 2, 9, 4, 5]), 6 * 24)
    assert spans.slices() == [slice(0, 72), slice(216, 240), slice(96, 144)]


@pytest.mark.parametrize("target", ["other memory", "same cache", "same memory"])
def test_random_local_copies(start, target):
    endpoint, random = start(1), np.random.default_rng(0)
    src, src_cache, _ = held(endpoint)
    dst = noise(seed=1) if target == "other memory" else src
    dst_cache = src_cache if target == "same cache" else endpoint.register_kv_cache(DESC, dst)
    for case in range(100):
        src[:] = noise(seed=case)
        count = random.integers(1, 6)
        rows, *lists = (some_rows(random, 16, count) for _ in range(random.integers(2, 5)))
        expected = dst.copy()
        for dst_rows in lists:
            for src_row, dst_row in zip(rows, dst_rows, strict=True):
                expected[:, dst_row] = src[:, src_row]
        endpoint.copy_kv_blocks(src_cache, dst_cache, rows, lists)
        assert np.array_equal(dst, expected), case

        offset = random.integers(0, 24)
        size = random.choice([-1, random.integers(1, 25 - offset)])
        part = slice(offset, None if size == -1 else offset + size)
        expected[:, lists[0][0], part] = src[:, rows[0], part]
        endpoint.copy_kv_cache(src_cache, dst_cache, rows[0], lists[0][0], offset, size)
        assert np.array_equal(dst, expected), case


def test_refused_local_copies(start):
    endpoint = start(1)
    (data, cache, _), (_, narrow, _) = held(endpoint), held(endpoint, replace(DESC, shape=[16, 8]))
    with fails(Status.FAILED):
        endpoint.copy_kv_blocks(narrow, cache, [0], [[1]])
    for rows, lists in [([0], []), ([0], [1]), ([], [[]]), ([16], [[0]]), ([0], [[1], [16]]), ([0], [[1], [2, 3]])]:
        with fails(Status.PARAM_INVALID):
            endpoint.copy_kv_blocks(cache, cache, rows, lists)
    for arguments in [(16, 0), (0, -1), (0, 0, 8), (0, 0, 4, 5), (0, 0, 0, 0), (0, 0, -1)]:
        with fails(Status.PARAM_INVALID):
            endpoint.copy_kv_cache(narrow, cache, *arguments)
    for target in (narrow, endpoint.allocate_cache(replace(DESC, num_tensors=2))):
        with fails(Status.PARAM_INVALID):
            endpoint.copy_kv_cache(cache, target)
    assert np.array_equal(data, noise())
