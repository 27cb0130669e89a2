"""A forked child has none of the engine's threads. It gets errors, and leaves its parent alone."""

import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, gc, os, signal, sys
import numpy as np
from kvell import LLM, EngineStoppedError, OptionError, SamplingParams
from kvell.speculative import KVCacheModel

model, device, ending = sys.argv[1:]
greedy = SamplingParams(temperature=0, max_tokens=4)
llm = LLM(model, device=device, threads=2)
(wanted,), ids, borrower = llm.generate("a", greedy), llm.tokenize("the rain"), KVCacheModel(llm)
running = llm.stream("a", SamplingParams(n=8, max_tokens=2000, ignore_eos=True))
next(running)

async def first(pieces):
    return await anext(pieces)

if not (child := os.fork()):
    signal.alarm(60)
    for call in (
        lambda: llm.generate("a"),
        lambda: llm.generate("a", SamplingParams(structured_outputs={"regex": "a"})),
        lambda: llm.chat([{"role": "user", "content": "a"}]),
        lambda: next(llm.stream("a")),
        lambda: list(running),
        lambda: asyncio.run(llm.agenerate("a")),
        lambda: asyncio.run(first(llm.astream("a"))),
        lambda: llm.reset_prefix_cache(),
        lambda: borrower.generate(np.array([[5]]), 1),
    ):
        try:
            call()
            sys.exit("a call returned")
        except EngineStoppedError as error:
            assert "before a fork" in str(error)
    assert llm.tokenize("the rain") == ids and llm.detokenize(ids) == "the rain"
    if ending == "close":
        llm.close()
    if ending == "replace":
        del llm, borrower, running
        gc.collect()
        assert LLM(model, device=device, threads=2).generate("a", greedy)[0].token_ids == wanted.token_ids
    if ending == "refused":
        try:
            LLM(model, device=device)
            sys.exit("it was made")
        except OptionError as error:
            assert "spawn" in str(error)
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert next(running) and llm.generate("a", greedy) == [wanted]
"""


@pytest.mark.parametrize(
    ("device", "ending"), [("cpu", "exit"), ("cpu", "close"), ("cpu", "replace"), ("torch-cpu", "refused")]
)
def test_a_forked_child_is_told_why_and_ends(tiny_model, device, ending):
    command = [sys.executable, "-c", SCRIPT, tiny_model, device, ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
