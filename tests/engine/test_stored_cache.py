"""Which stored pages an engine takes for its own."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from kvell import LLM, SamplingParams, _native
from kvell.cache.disk import upkeep
from kvell.cache.disk.folder import Folder
from tests.support.models import write_tiny_model

PROMPT = list(range(3, 73))
PARAMS = SamplingParams(temperature=0, max_tokens=4, logprobs=1, cache_salt="salt")
SAMPLES = Path(__file__).parent / "stored"


def ask(model, **options):
    with LLM(model, **options) as llm:
        return llm.generate(PROMPT, PARAMS)[0]


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
@pytest.mark.parametrize("sample", sorted(path.name for path in SAMPLES.glob("format-*")))
def test_a_cache_from_each_release_opens_whole(sample, quant, cache_dir):
    shutil.copytree(SAMPLES / sample, cache_dir)
    assert [finding.fault for finding in upkeep.check(Folder(cache_dir))] == [None] * 6
    if not _native.Cpu(_native.instruction_sets()[0], 1).fused:
        pytest.skip("the sample holds the bits of CPUs with fused multiply-add")
    warm = ask(SAMPLES / "model", quant=quant)
    assert warm.usage.cached_by_tier["disk"] == 64
    assert warm.logprobs == ask(SAMPLES / "model", quant=quant, disk_cache=0).logprobs


def change_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.self_attn.k_proj.weight"][5, 7] += 1
    save_file(weights, folder / "model.safetensors")


def change_config(**changes):
    def change(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return change


@pytest.mark.parametrize("change", [change_a_weight, change_config(rope_theta=5000), change_config(rms_norm_eps=1e-3)])
def test_a_model_that_is_overwritten_in_place_misses(tmp_path, change):
    ask(folder := write_tiny_model(tmp_path, dtype="float32"))
    change(folder)
    assert ask(folder).usage.cached_tokens == 0


def test_pages_follow_the_weights_and_the_quantisation_but_no_other_option(tiny_model, tmp_path):
    ask(tiny_model)
    assert ask(tiny_model, quant="int4").usage.cached_tokens == 0
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert ask(moved, threads=3, max_model_len=100).usage.cached_tokens == 64


def test_with_the_disk_tier_off_nothing_is_stored(tiny_model, cache_dir):
    ask(tiny_model, disk_cache=0, weight_cache=0)
    assert not cache_dir.exists()


def test_a_reset_reaches_every_tier(tiny_model):
    with LLM(tiny_model, host_cache="1MiB") as llm:
        llm.generate(PROMPT, PARAMS)
        llm.reset_prefix_cache()
        assert llm.generate(PROMPT, PARAMS)[0].usage.cached_tokens == 0


def test_the_choices_of_a_one_off_request_do_not_make_it_a_conversation(tiny_model):
    with LLM(tiny_model, kv_cache="160KiB", disk_cache=0) as llm:
        for turns in (PROMPT, PROMPT * 2):
            llm.generate(turns, PARAMS)
        for token in range(100, 108):
            llm.generate([token] * 200, SamplingParams(n=2, max_tokens=1))
        assert llm.generate(PROMPT * 3, PARAMS)[0].usage.cached_tokens == 128
