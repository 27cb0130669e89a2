"""Choosing a back end, and the engine on PyTorch's CPU."""

import re
import subprocess
import sys
from contextlib import closing, nullcontext

import numpy as np
import pytest
import torch

from kvell import LLM, OptionError, SamplingParams
from kvell.cache.chain import Chain
from kvell.engine.core import Engine
from kvell.engine.options import EngineOptions
from kvell.engine.streams import Stream
from kvell.speculative import KVCacheModel
from tests.support.server import Server

PROMPT = list(range(3, 73))


def run_without(packages, *arguments):
    """`kvell` in a process in which these packages are not installed."""
    script = f"""
import sys
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name in {packages} else find(name, *rest)
from kvell.cli import main
main()
"""
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("missing", "device", "words"),
    [
        (["torch", "triton"], "cuda", 'needs torch, which is not installed. Run pip install ".[gpu]"'),
        (["triton"], "cuda:1", 'needs triton, which is not installed. Run pip install ".[gpu]"'),
        (["torch"], "torch-cpu", "Run pip install torch"),
    ],
)
def test_a_missing_package_is_one_line_before_any_download(missing, device, words):
    done = run_without(missing, "serve", "no/such-model", "--port", "0", "--device", device)
    (line,) = done.stderr.splitlines()
    assert done.returncode and words in line


def test_torch_cpu_needs_only_torch(tiny_model):
    done = run_without(["triton"], "generate", str(tiny_model), "hi", "--max-tokens", "3", "--device", "torch-cpu")
    assert (done.returncode, done.stderr) == (0, "") and done.stdout.strip()


def test_the_native_back_end_imports_no_torch(tiny_model):
    script = f"""
import sys
import kvell.cli, kvell.ops, kvell.server
from kvell.engine import devices
devices._GPU_DRIVERS = ()
kvell.LLM({str(tiny_model)!r}).generate("hi")
assert not {{"torch", "triton"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("cuda", "words"), [(None, "needs a CUDA build of PyTorch"), ("13.0", "finds no NVIDIA GPU")])
def test_without_a_gpu_the_message_says_what_to_do(tiny_model, monkeypatch, cuda, words):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OptionError, match=f"^[^\n]*{words}[^\n]*use --device cpu.$"):
        LLM(tiny_model, device="cuda")


def assert_pages_return_unchanged_from_each_tier(model, device):
    """The pool holds three pages, so the second prompt pushes out the first."""

    def ask(engine, prompt):
        with closing(Stream(engine, [prompt], SamplingParams(temperature=0, max_tokens=1, logprobs=2))) as stream:
            ((piece,),) = stream
        engine.flush_cache()
        chain = Chain(len(prompt), engine.root_key(), 32)
        chain.tokens[:] = prompt
        pages = [page.tobytes() for page in engine.own_tiers()[0].fetch([chain.key(0), chain.key(1)])]
        return {tier for tier, count in piece.usage.cached_by_tier.items() if count}, pages, piece.logprobs

    options = EngineOptions(device=device, kv_cache=3 * 8192, host_cache="1MiB")
    with closing(Engine(str(model), options)) as engine:
        tiers, pages, _ = ask(engine, PROMPT)
        assert not tiers and len(set(pages)) == 2 and np.isfinite(np.frombuffer(b"".join(pages), np.float16)).all()
        tiers, _, logprobs = ask(engine, PROMPT)
        assert tiers == {"device"}
        ask(engine, PROMPT[::-1])
        assert ask(engine, PROMPT) == ({"host"}, pages, logprobs)
    with closing(Engine(str(model), options)) as engine:
        assert ask(engine, PROMPT) == ({"disk"}, pages, logprobs)


def test_pages_go_to_host_and_disk_and_back_unchanged(tiny_model):
    assert_pages_return_unchanged_from_each_tier(tiny_model, "torch-cpu")


def test_a_peer_lends_only_to_its_own_back_end(tiny_model):
    flags, params = ("--device", "torch-cpu", "--threads", "1"), SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    with Server(*flags, model=str(tiny_model)) as lender:
        request = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0, "logprobs": 0}
        lent = [lender.http.post("/v1/completions", json=request).json()["choices"][0] for _ in range(2)][1]
        with LLM(tiny_model, device="cpu", quant="none", peer=lender.url) as llm:
            assert llm.generate(PROMPT, params)[0].usage.cached_tokens == 0
        with LLM(tiny_model, device="torch-cpu", threads=1, peer=lender.url) as llm:
            (borrowed,) = llm.generate(PROMPT, params)
    assert borrowed.usage.cached_by_tier["peer"] == 64
    assert [entry.logprob for entry in borrowed.logprobs] == pytest.approx(lent["logprobs"]["token_logprobs"], abs=1e-5)


def test_torch_cpu_leaves_the_caller_s_threads_as_they_were(tiny_model):
    before = torch.get_num_threads()
    with LLM(tiny_model, device="torch-cpu", threads=before + 1) as llm:
        llm.generate(PROMPT, SamplingParams(max_tokens=2))
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", dtype=torch.bfloat16)])
def test_the_caller_s_torch_modes_change_nothing(tiny_model, mode):
    def results(mode):
        with mode():
            llm = LLM(tiny_model, device="torch-cpu", threads=1, disk_cache=0)
            ids = (model := KVCacheModel(llm, temperature=2.0, seed=0)).generate(PROMPT, 2)
        with llm:
            model.generate(ids, 1)
            return model.past_probs.tolist(), llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=2))

    assert results(mode) == results(nullcontext)


def test_a_torch_device_names_a_device():
    assert EngineOptions(device=torch.device("cuda", 1)).device == "cuda:1"


def test_verify_says_how_far_apart_an_inexact_back_end_is(tiny_model):
    done = run_without([], "verify", str(tiny_model), "--device", "torch-cpu", "--threads", "1")
    gaps = re.findall(r"DIFFERENT .* none of 200 tokens differ; logprobs up to (\S+) apart", done.stdout)
    assert done.returncode == 1 and len(gaps) == done.stdout.count("DIFFERENT") > 0 and max(map(float, gaps)) < 0.01
    assert done.stdout.endswith("--device cpu has none.\n")
