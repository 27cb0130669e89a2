"""A runner without a model. Each position's KV is a hash of all tokens up to it, so a wrong page never looks right."""

import zlib
from collections import defaultdict, deque

import numpy as np

from kvell.scheduler import ModelSettings, QueryAdd, QueryUpdate, Settings
from kvell.scheduler.protocol.adapter import QueryScheduler
from kvell.scheduler.protocol.settings import layout_of

PAGE, CHUNK, HEADS = 4, 8, 4
PAGE_BYTES = 2 * 2 * PAGE * HEADS * 4 * 2  # K and V, layers, tokens, heads, width, bytes


def settings(pages=64, model=None, **changes):
    fields = {"page_size": PAGE, "max_batch_size": 4, "recommended_chunk_prefill_token_count": CHUNK}
    fields |= {"gpu_memory_size": 1 << 24, "total_kvcache_pages": pages, "memory_pool_size_GB": 0}
    shape = ModelSettings(**{"layer_count": 2, "num_k_heads": HEADS, "k_head_dim": 4} | (model or {}))
    return Settings(model_settings=shape, **fields | changes)


def prompt(length, seed=0):
    return np.random.default_rng(seed).integers(1, 1000, length).tolist()


def query(tokens, output=4, **fields):
    return QueryAdd(
        **{"query_token": tokens, "query_length": len(tokens), "estimated_length": len(tokens) + output} | fields
    )


def hashes(tokens):
    states = [0]
    for token in tokens:
        states.append(zlib.crc32(int(token).to_bytes(4, "little"), states[-1]))
    return np.array(states[1:], np.uint64)


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(hashes(tokens)[-1]) % 997 + 1)
    return tokens[len(tokens) - count :]


class Runner:
    """Reports at once, or a step late. A late one computes at once too, or in the `background` until the next call."""

    def __init__(self, settings, mode):
        self.mode, self.now = mode, 0.0
        self.seconds = lambda tokens: 0.01  # that a step takes
        self.scheduler = QueryScheduler(settings, clock=lambda: self.now)
        self.page_size, self.layout = settings.page_size, layout_of(settings)
        self.context = self.scheduler.get_inference_context()
        self.tokens, self.lengths, self.positions, self.tables = {}, {}, {}, {}
        self.chunks = defaultdict(list)  # (start, length)
        self.done, self.failing = set(), set()
        self.reports_finished = True  # else it never mentions a query again once that has stopped
        self._results = deque([[]] if mode == "late" else [])
        self._launched = None

    def add(self, tokens, output=4, **fields):
        return self.scheduler.add_query(query(tokens, output, **fields))

    def output(self, id):
        return self.tokens[id][self.lengths[id] :]

    def cached(self, id):
        return self.chunks[id][0][0]

    def step(self):
        ready = len(self._results) > (self.mode == "late")
        batch = self.scheduler.update_last_batch(self._results.popleft() if ready else [])
        self.scheduler.audit()
        computing = batch
        if self.mode == "background":
            computing, self._launched = self._launched, batch
        self._results.append(self._compute(computing) if computing else [])
        return batch

    def finish(self):
        batches, idle = [], 0
        while idle < 4:
            batch = self.step()
            idle = 0 if batch.query_ids else idle + 1
            batches += [batch] if batch.query_ids else []
        return batches

    def complete(self, tokens, output=4, **fields):
        """Runs one query, checks its answer, and returns how many of its tokens were cached."""
        id = self.add(tokens, output, **fields)
        self.finish()
        assert self.output(id) == continuation(tokens, output)
        return self.cached(id)

    def held(self):
        return self.scheduler._cache.pool.held

    def flush(self):
        self.scheduler._cache.flush()

    def _compute(self, batch):
        work = batch.prefill_mini_batches + [
            (id, self.positions[id], 1) for ids in batch.decode_mini_batches for id in ids
        ]
        self.now += self.seconds(sum(length for _, _, length in work)) if work else 0
        updates = []
        for id, start, length in work:
            row, end, finished = batch.query_ids.index(id), start + length, id in self.done
            if id not in self.tokens:
                self.lengths[id] = batch.query_lengths[row]
                self.tokens[id] = batch.query_tokens[row][: self.lengths[id]].tolist()
                self.tables[id], self.positions[id] = batch.block_indexes[row].copy(), start
            assert start == self.positions[id] and np.array_equal(self.tables[id], batch.block_indexes[row])
            self.positions[id], reading = end, end < self.lengths[id]
            if start < self.lengths[id]:
                self.chunks[id].append((start, length))
            tokens = self.tokens[id] + [0] * finished
            self._attend(self.tables[id], tokens[:end], start, spoil=id in self.failing)
            if id in self.failing:
                self.done.add(id)
                self.tokens[id] += [0] * (not reading and not finished)
                updates.append(QueryUpdate(id=id, ok=False))
                continue
            token = continuation(tokens[:end], 1)[0]
            if not reading and not finished:
                self.tokens[id].append(token)
                if any(self.output(id)[-len(stop) :] == stop for stop in batch.stop_criteria[row]):
                    self.done.add(id)
            if self.reports_finished or not finished:
                updates.append(QueryUpdate(id, True, reading, id in self.done, end, token))
        return updates

    def _attend(self, table, tokens, start, spoil):
        """Writes the KV from `start` on, then checks all of it."""
        positions, states = np.arange(len(tokens)), hashes(tokens)
        pages, slots = table[positions // self.page_size], positions % self.page_size
        for kind, pools in enumerate((self.context.k_cache, self.context.v_cache)):
            for device, pool in enumerate(pools):
                data = pool.view(np.uint8)
                layers, _, _, heads, width = data.shape
                place = np.arange(layers * heads * width, dtype=np.uint64).reshape(layers, 1, heads, width)
                place += place.size * (2 * (0 if self.layout.replicated else device) + kind) + 1
                wanted = (states[:, None, None] * place % 251).astype(np.uint8)
                data[:, pages[start:], slots[start:]] = 255 if spoil else wanted[:, start:]
                assert spoil or np.array_equal(data[:, pages, slots], wanted), "a page holds the wrong KV"
