"""Checkpoints as they are published: around vision towers, in MXFP4, and with weights that are not for us."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvell import LLM
from kvell.backends.cpu import CpuBackend
from kvell.engine.inspection import inspect_model
from kvell.models import load_model
from tests.backends.test_cpu import TOKENS, score
from tests.models.folders import contents, edit_json, edit_weights, refusal
from tests.models.test_families import FAMILIES, SIZES, write

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
PICTURE = {"image_size": 28, "patch_size": 14}
WRAPPED = {
    "gemma3": ("gemma3", TOWER | PICTURE),
    "gemma4": ("gemma4, shared KV", TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 8}),
    "gemma4_unified": ("gemma4_unified", {"mm_embed_dim": 16, "output_proj_dims": 16}),
    "mistral3": ("ministral3", TOWER | PICTURE | {"head_dim": 16}),
}


def assert_like(folder, reference, length=200, served_context=None):
    ours = score(CpuBackend(load_model(folder, served_context).program, "none", 1), [length])
    tokens = torch.tensor(TOKENS).long()
    with torch.no_grad():
        logits = reference.eval()(input_ids=tokens[None, :length]).logits[0]
    wanted = logits.log_softmax(-1)[range(length), tokens[1 : length + 1]]
    np.testing.assert_allclose([logprob for _, logprob, _ in ours], wanted, atol=0.02)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("model_type", WRAPPED)
def test_a_vision_checkpoint_loads_as_its_text_model(model_type, original_names, tmp_path, tiny_model, caplog):
    name, tower = WRAPPED[model_type]
    text = AutoModelForCausalLM.from_pretrained(write(name, tmp_path / "text", tiny_model))
    inner = deepcopy(SIZES | FAMILIES[name][1] | {"model_type": FAMILIES[name][0]})
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(model_type, text_config=inner, vision_config=dict(tower), tie_word_embeddings=tied)
    whole = AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder := tmp_path / "whole", save_original_format=original_names)
    shutil.copy(tiny_model / "tokenizer.json", folder)

    assert_like(folder, whole)
    assert "Only the text model" in caplog.text
    report = inspect_model(str(folder), 1 << 30)
    assert report.loads and report.weights_checked and report.text_only


def test_mxfp4_experts_are_the_bfloat16_weights_that_transformers_decodes(tmp_path, tiny_model):
    plain = write("gpt_oss", tmp_path / "plain", tiny_model, sizes=SIZES | {"hidden_size": 96, "intermediate_size": 64})
    packed = shutil.copytree(plain, tmp_path / "packed")
    decoded = {name: tensor.bfloat16() for name, tensor in load_file(plain / "model.safetensors").items()}
    stored = dict(decoded)
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(100, 130, blocks.shape[:-1], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales).contiguous() + 0  # an integer level has no -0
    save_file(decoded, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})

    assert len(stored) > len(decoded)
    assert contents(load_model(packed).program) == contents(load_model(plain).program)
    small, large = (inspect_model(str(folder), 1 << 30).sizes for folder in (packed, plain))
    assert small.default_quant == "file" and small.quants["file"].weight_bytes < large.quants["int8"].weight_bytes
    assert small.quants.items() > large.quants.items()
    edit_json(packed / "config.json", intermediate_size=50)
    assert "a multiple of 32" in refusal(packed)


def test_mistral_with_layer_types_alternates(tmp_path, tiny_model):
    edit_json(write("ministral", tmp_path, tiny_model) / "config.json", model_type="mistral")
    assert [block.window for block in load_model(tmp_path).program.attending] == [70, 0]
    assert_like(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize(
    ("name", "passed_over", "refused"),
    [
        ("deepseek_v3", ["2.eh_proj", "2.self_attn.o_proj", "2.shared_head.head"], "3.eh_proj"),
        ("glm4_moe", ["2.enorm"], "1.enorm"),
        ("glm4_moe_lite", ["2.embed_tokens"], "20.embed_tokens"),
        ("gemma4, shared KV", ["3.self_attn.k_proj", "4.self_attn.v_proj", "4.self_attn.k_norm"], "4.self_attn.v"),
    ],
)
def test_drafting_layers_and_unused_kv_weights_are_passed_over(name, passed_over, refused, tmp_path, tiny_model):
    def add(*names):
        extra = {f"model.layers.{each}.weight": np.ones(3, np.float32) for each in names}
        edit_weights(tmp_path, lambda weights: weights.update(extra))

    expected = contents(load_model(write(name, tmp_path, tiny_model)).program)
    add(*passed_over)
    assert contents(load_model(tmp_path).program) == expected
    add(refused)
    assert f"model.layers.{refused}" in refusal(tmp_path)


def test_longrope_goes_by_the_served_context(tmp_path, tiny_model):
    write("phi3", tmp_path, tiny_model)
    for length, served_context in ((128, 128), (200, 201)):  # transformers goes by the length
        assert_like(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path), length, served_context)
    keys = []
    for served_context in (64, 128, 129, None):
        with LLM(tmp_path, device="cpu", threads=1, kv_cache="1MiB", max_model_len=served_context) as llm:
            keys.append(llm._lend_backend().fingerprint)
    assert keys[0] == keys[1] != keys[2] == keys[3]


def test_kimi_is_deepseek_and_is_told_what_it_needs(tmp_path, tiny_model):
    expected = contents(load_model(write("deepseek_v3", tmp_path, tiny_model)).program)
    edit_json(tmp_path / "config.json", model_type="kimi_k2")
    assert contents(load_model(tmp_path).program) == expected
    (tmp_path / "tokenizer.json").rename(tmp_path / "tiktoken.model")
    assert "Kimi's tiktoken.model" in refusal(tmp_path, LLM)
