"""Whatever happens to a constraint's process happens to its own request alone."""

import itertools
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from benchmarks.hostile import AMBIGUOUS_GRAMMAR, ENDLESS_REGEX, chained_refs, chained_rules
from kvell import LLM, RequestError, SamplingParams
from kvell.effort import AbandonedError, Pacer, effort
from kvell.sampling import grammar
from kvell.sampling.depth import MAX_DEPTH
from tests.support.processes import eventually, needs_proc, workers

pytestmark = needs_proc

CLOSE = 63  # the token of "]"
PLAIN = SamplingParams(temperature=0, max_tokens=50, ignore_eos=True)
LETTERS = SamplingParams(structured_outputs={"regex": "[A-Z]{60}"}, seed=1, logprobs=0)


@pytest.fixture
def llm(tiny_model):
    with LLM(tiny_model) as opened:
        yield opened
    assert not workers(os.getpid(), 1)


def under_way(llm):
    """A constrained stream, its first pieces, and the process that follows it, stopped and so demoted."""
    backend, go_on = llm._engine.backend, threading.Event()
    step, steps = backend.step, itertools.count()
    backend.step = lambda *arguments: (next(steps) < 2 or go_on.wait()) and step(*arguments)  # or it might be over
    stream = llm.stream("go", LETTERS)
    pieces = [next(stream), next(stream)]
    (follower,) = workers(os.getpid(), 3)
    os.kill(follower, signal.SIGSTOP)
    go_on.set()
    eventually(lambda: os.getpriority(os.PRIO_PROCESS, follower) == 19)
    return stream, pieces, follower


def test_a_stalled_constraint_holds_up_nobody_and_keeps_its_bits(llm):
    wanted, plain = llm.generate("go", LETTERS)[0], llm.generate("a", PLAIN)[0]
    eventually(lambda: not workers(os.getpid(), 3))
    stream, pieces, follower = under_way(llm)
    try:
        assert llm.generate("a", PLAIN)[0].token_ids == plain.token_ids
        assert llm.generate("a", SamplingParams(structured_outputs={"choice": ["yes"]}))[0].text == "yes"
    finally:
        os.kill(follower, signal.SIGCONT)
    assert [each for piece in (*pieces, *stream) for each in piece.logprobs] == wanted.logprobs


def test_the_engines_own_process_never_loads_the_grammar_library(tiny_model):
    script = f"""import sys, kvell
with kvell.LLM({str(tiny_model)!r}) as llm:
    print(llm.generate("a", {{"structured_outputs": {{"choice": ["yes"]}}}})[0].text, "llguidance" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "yes False\n"


def test_a_crash_fails_one_request(llm):
    stream, _, follower = under_way(llm)
    os.kill(follower, signal.SIGSEGV)
    os.kill(follower, signal.SIGCONT)
    with pytest.raises(RequestError, match="crashed its process"):
        list(stream)
    assert len(llm.generate("go", LETTERS)[0].text) == 60


@pytest.mark.parametrize("level", [1, 2])
def test_workers_that_were_killed_are_replaced(llm, level):
    wanted = llm.generate("go", LETTERS)[0].text
    (victim,) = workers(os.getpid(), level)
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: not workers(os.getpid(), level))
    assert llm.generate("go", LETTERS)[0].text == wanted
    assert llm.generate("a", SamplingParams(structured_outputs={"choice": ["yes"]}))[0].text == "yes"


def test_a_closed_stream_leaves_no_process(llm):
    stream, _, follower = under_way(llm)
    stream.close()
    eventually(lambda: not Path(f"/proc/{follower}").exists())


def test_many_constraints_need_few_processes(tiny_model, monkeypatch):
    monkeypatch.setattr(grammar, "_KEPT_WORKERS", 2)
    words = [f"word {number}" for number in range(12)]
    with LLM(tiny_model, max_num_seqs=3) as llm:
        answers = llm.generate(["a"] * 12, [SamplingParams(structured_outputs={"choice": [word]}) for word in words])
        assert [answer.text for answer in answers] == words
        eventually(lambda: len(workers(os.getpid(), 2)) == 2)


def test_compiling_has_a_time_limit(llm, monkeypatch):
    monkeypatch.setattr(grammar, "COMPILE_SECONDS", 0.05)
    with pytest.raises(RequestError, match=r"passed a limit \(0.05 s to compile"):
        llm.generate("go", SamplingParams(structured_outputs={"regex": ENDLESS_REGEX}))
    assert len(llm.generate("go", PLAIN)[0].token_ids) == 50


def test_a_mask_has_a_time_limit(llm, monkeypatch):
    monkeypatch.setattr(grammar, "MASK_SECONDS", 0.01)
    ambiguous = {"grammar": AMBIGUOUS_GRAMMAR}
    with pytest.raises(RequestError, match=r"0.01 s for a token"):
        llm.generate("go", SamplingParams(structured_outputs=ambiguous, logit_bias={2: -100}))


def test_compiling_stops_when_its_caller_leaves(llm):
    params = SamplingParams(structured_outputs={"regex": ENDLESS_REGEX})
    left = threading.Event()
    threading.Thread(target=lambda: eventually(lambda: workers(os.getpid(), 2)) and left.set()).start()
    with pytest.raises(AbandonedError), effort(left, Pacer()):
        llm.generate("go", params)
    eventually(lambda: not workers(os.getpid(), 2))


@pytest.mark.parametrize(
    "constraint", [{"json": chained_refs(MAX_DEPTH)}, {"grammar": chained_rules(MAX_DEPTH)}], ids=["schema", "lark"]
)
def test_the_deepest_constraints_work(llm, constraint):
    answer = llm.generate("go", SamplingParams(structured_outputs=constraint, seed=1, logit_bias={CLOSE: 100}))[0]
    assert answer.finish_reason == "stop" and answer.text.endswith(("]", "az"))


def test_a_choice_may_be_empty_or_begin_another(llm):
    params = SamplingParams(structured_outputs={"choice": ["", "x", "xy"]}, n=64, temperature=100, seed=1)
    assert {answer.text for answer in llm.generate("go", params)} == {"", "x", "xy"}
