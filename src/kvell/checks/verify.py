"""Proves exactness on a model and machine: the same requests down every path must give the same bits."""

from __future__ import annotations

import mmap
import random
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import cycle, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvell import _native
from kvell.cache.disk.folder import Folder
from kvell.engine.core import Engine
from kvell.engine.devices import on_gpu
from kvell.engine.options import EngineOptions
from kvell.engine.outputs import Completion, TokenLogprob, join
from kvell.engine.streams import Stream
from kvell.errors import OptionError
from kvell.sampling.params import SamplingParams

# Either side of a page's edge, and past an attention segment's.
PROMPT_LENGTHS = (5, 31, 33, 64, 290)
NEW_TOKENS = 40
CONTEXT = 352
_STEP_TOKENS = 512
_AMPLE = "1T"
_DRAFTERS = {"ngram": "n-grams", "mtp": "the model's own head"}


@dataclass(frozen=True)
class Verdict:
    path: str
    compared: int  # tokens, each with its logprob and those of the likeliest tokens
    different: int
    other_tokens: int  # of the different, how many are not even the same token
    largest_gap: float  # between logprobs, as long as a request's tokens were the same
    exercised: bool = True  # False if the path was not taken, so that equality proves nothing

    @property
    def passed(self) -> bool:
        return self.exercised and not self.different


def verify(model: str, options: EngineOptions) -> Iterator[Verdict]:
    """Each path is compared with running the requests one at a time, from an empty cache. `options` are settled."""

    def start(**changes: Any) -> closing[Engine]:
        return closing(
            Engine(
                model,
                replace(
                    options,
                    **{"host_cache": 0, "disk_cache": 0, "draft": "off", "role": "mixed", "peer": (), **changes},
                ),
            )
        )

    # A folder of its own, since the user's would turn the reference run into a cache hit.
    # Its weights are packed afresh too, so the paths that map them are compared with that.
    with TemporaryDirectory() as scratch:
        on_disk = {"cache_dir": scratch, "disk_cache": _AMPLE, "disk_write_budget": _AMPLE, "weight_cache": 0}
        with start(**on_disk) as engine:
            if engine.max_model_len < CONTEXT:
                raise OptionError(f"Verifying needs a context of {CONTEXT} tokens, not {engine.max_model_len}.")
            facts, trial = engine.describe(), _Trial(engine)
            # With room for one more state, a second request can start, and cannot go on.
            layout = engine.backend.layout
            one_context = (layout.pages_for(CONTEXT, _STEP_TOKENS) + layout.state.pages) * layout.page_bytes
            yield trial.compare("all requests in one batch", trial.run(engine, "batch"))
            yield trial.hit("cache hit: working pool", engine, "batch", "device")
            yield trial.score(engine)
        with start(**on_disk) as engine:
            yield trial.hit("cache hit: disk, after a restart", engine, "batch", "disk")
            _damage_pages(Folder(scratch))
            results = trial.run(engine, "alone")
            misses = [each.usage.cache_miss for each in results if each.usage and each.usage.cache_miss]
            yield trial.compare("damaged pages on disk", results, any(miss.reason == "damaged" for miss in misses))

    small_pool = {"kv_cache": one_context, "max_model_len": CONTEXT, "max_num_batched_tokens": _STEP_TOKENS}
    with start(**small_pool, host_cache=_AMPLE, max_num_seqs=64) as engine:
        results = []
        for copies in (1, 4, 16):  # a pool that fits a model's windows for one context takes more to overfill
            results += trial.run(engine, "small", copies)
            if engine.stats.preemptions:
                break
        yield trial.compare("preemption and eviction", results, engine.stats.preemptions > 0)
        engine.flush_cache()
        yield trial.hit("cache hit: host memory, after eviction", engine, "small", "host")

    for draft in dict.fromkeys(["ngram", "ngram" if options.draft == "off" else options.draft]):
        with start(draft=draft) as engine:
            engine.draft_eagerly()
            path = f"speculation: {_DRAFTERS.get(str(draft), 'draft model')}"
            yield trial.compare(path, trial.run_alone(engine, "draft"), engine.stats.accepted_draft_tokens > 0)

    for path, changes in _variants(options, facts):
        with start(**changes) as engine:
            yield trial.compare(path, trial.run(engine, "variant"))


def _variants(options: EngineOptions, facts: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "prompts in chunks of 37", {"max_num_batched_tokens": 37}
    if not on_gpu(options):
        threads = 1 if facts["threads"] > 1 else 3
        yield f"threads: {threads} instead of {facts['threads']}", {"threads": threads, "weight_cache": 0}
    for isa in _native.instruction_sets() if options.device == "cpu" else ():
        if isa != facts["isa"] and _native.Cpu(isa, 1).fused == _native.Cpu(facts["isa"], 1).fused:
            yield f"kernels: {isa} instead of {facts['isa']}", {"isa": isa, "weight_cache": 0}


class _Trial:
    """Requests long and short, greedy and sampled, with and without penalties."""

    def __init__(self, engine: Engine) -> None:
        rng = random.Random(0)
        self._prompts = [[rng.randrange(engine.vocab_size) for _ in range(length)] for length in PROMPT_LENGTHS]
        self._wanted = [completion.logprobs for completion in self.run_alone(engine, "alone")]

    def run_alone(self, engine: Engine, salt: str) -> list[Completion]:
        return [_finish(self._submit(engine, i, salt)) for i in range(len(self._prompts))]

    def run(self, engine: Engine, salt: str, copies: int = 1) -> list[Completion]:
        salts = [salt + "'" * copy for copy in range(copies)]
        streams = [[self._submit(engine, i, each) for each in salts] for i in range(len(self._prompts))]
        return [_finish(stream) for batch in zip(*streams, strict=True) for stream in batch]

    def compare(self, path: str, completions: list[Completion], exercised: bool = True) -> Verdict:
        return self._judge(path, [completion.logprobs for completion in completions], exercised)

    def hit(self, path: str, engine: Engine, salt: str, tier: str) -> Verdict:
        results = self.run(engine, salt)
        return self.compare(path, results, any(each.usage and each.usage.cached_by_tier[tier] for each in results))

    def score(self, engine: Engine) -> Verdict:
        params = SamplingParams(max_tokens=0, prompt_logprobs=3, cache_salt="score")
        texts = [p + [entry.token_id for entry in out] for p, out in zip(self._prompts, self._wanted, strict=True)]
        scores = [_finish(Stream(engine, [text], params)).prompt_logprobs[-NEW_TOKENS:] for text in texts]
        return self._judge("output scored as a prompt", scores, True)

    def _judge(self, path: str, results: list[list[TokenLogprob]], exercised: bool) -> Verdict:
        requests = [list(zip(*both, strict=True)) for both in zip(results, cycle(self._wanted))]
        pairs = [pair for request in requests for pair in request]
        agreed = [pair for request in requests for pair in takewhile(_same_token, request)]
        gap = max((abs(got.logprob - wanted.logprob) for got, wanted in agreed), default=0.0)
        different, others = sum(got != wanted for got, wanted in pairs), sum(not _same_token(pair) for pair in pairs)
        return Verdict(path, len(pairs), different, others, gap, exercised)

    def _submit(self, engine: Engine, i: int, salt: str) -> Stream:
        params = SamplingParams(
            max_tokens=NEW_TOKENS,
            ignore_eos=True,
            logprobs=3,
            temperature=0.8 * (i % 2),
            top_p=0.95,
            frequency_penalty=0.1 * (i // 3),
            logit_bias={7: 100, 8: 100} if i < 2 else {},  # these repeat themselves, which gives drafts to check
            seed=i,
            cache_salt=salt,
        )
        return Stream(engine, [self._prompts[i]], params)


def _same_token(pair: tuple[TokenLogprob, TokenLogprob]) -> bool:
    return pair[0].token_id == pair[1].token_id


def _damage_pages(folder: Folder) -> None:
    """Flips one bit in the middle of every page."""
    for entry in (entry for space in folder.spaces() for entry in folder.entries(space) if not entry.partial):
        with Path(entry.path).open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            data[len(data) // 2] ^= 0x40


def _finish(stream: Stream) -> Completion:
    with closing(stream):
        return join(piece for pieces in stream for piece in pieces)[0]
