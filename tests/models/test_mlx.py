"""Folders that mlx-lm has converted and quantised."""

import json
import shutil

import numpy as np
import pytest
import torch

from kvell.backends.footprint import usual_quant
from kvell.engine.inspection import inspect_model
from kvell.models import load_model
from kvell.models.families import check_config
from kvell.models.layout import read_config
from kvell.program.weights import widened
from tests.backends.test_cpu import TOKENS
from tests.models.folders import edit_json, refusal
from tests.models.test_families import FAMILIES, SIZES, write
from tests.models.test_quantized import DOWN, EVEN, down_of, edit, logprobs
from tests.support.models import write_tiny_model

mx = pytest.importorskip("mlx.core")
utils = pytest.importorskip("mlx_lm.utils")
mx.disable_compile()  # on a CPU it would run a C++ compiler


def convert(plain, group, bits, mode="affine", predicate=None, config=None):
    """The steps of `mlx_lm.convert`. Also gives the model. `config` is for its eyes only."""
    model, values = utils.load_model(plain, model_config=config)
    model, values = utils.quantize_model(model, values, group, bits, mode, quant_predicate=predicate)
    utils.save_model(folder := plain.with_name("mlx"), model)
    stated = {key: values[key] for key in ("quantization", "quantization_config")}
    (folder / "config.json").write_text(json.dumps(json.loads((plain / "config.json").read_text()) | stated))
    shutil.copy(plain / "tokenizer.json", folder)
    return folder, model


def logprobs_in_mlx(model):
    model.set_dtype(mx.float32)
    logits = torch.tensor(np.array(model(mx.array(TOKENS[None, :100]))[0]))
    return logits.log_softmax(-1)[range(100), TOKENS[1:101]].numpy()


def by_module(path, module):
    return {"bits": 6, "group_size": 32} if "down" in path or "embed" in path else "v_proj" not in path


@pytest.mark.parametrize(
    ("dtype", "group", "bits", "options"),
    [
        *(("bfloat16", 64, bits, {}) for bits in (2, 3, 4, 5, 6, 8)),
        ("float16", 32, 4, {}),
        ("float32", 128, 4, {}),
        ("bfloat16", 64, 3, {"predicate": by_module}),
        ("bfloat16", 32, 4, {"mode": "mxfp4"}),
        ("bfloat16", 32, 8, {"mode": "mxfp8"}),
    ],
)
def test_a_folder_gives_the_logprobs_of_mlx(dtype, group, bits, options, tmp_path):
    plain = write_tiny_model(tmp_path / "model", dtype=dtype, tie_word_embeddings=bits % 2 == 0, **EVEN)
    folder, model = convert(plain, group, bits, **options)
    wanted, down = logprobs_in_mlx(model), model.layers[1].mlp.down_proj
    stored = down.weight, down.scales, down.get("biases"), down.group_size, down.bits, down.mode
    decoded = np.array(mx.dequantize(*stored).astype(mx.float32))
    np.testing.assert_allclose(widened(down_of(folder).read()), decoded, rtol=0, atol=1e-7)
    np.testing.assert_allclose(logprobs(folder, "none"), wanted, atol=0.03)
    assert usual_quant(load_model(folder).program) == ("file" if bits < 8 else "int8")
    assert np.median(np.abs(logprobs(folder) - wanted)) < 0.12


WIDE = SIZES | {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
# Changes to each family's test model, so that mlx-lm can load it and quantises its experts.
EXPERTS = {"moe_intermediate_size": 64}
DELTA = {"full_attention_interval": 2, "linear_value_head_dim": 32}
CONVERTED = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3": {},
    "glm4": {},
    "granite": {},
    "granitemoe": {},
    "mixtral": {},
    "ministral3": {},
    "phi3": {"rope_parameters": None},
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    "gemma4, shared KV": {"hidden_size_per_layer_input": 32},
    "gemma4, experts": EXPERTS,
    "deepseek_v3": EXPERTS | {"num_key_value_heads": 4, "qk_nope_head_dim": 64},
    "glm4_moe_lite": {"num_key_value_heads": 4},  # only one of its two stacks for latent attention is quantised
    "glm4_moe": EXPERTS,
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA | EXPERTS,
    "qwen3_next": DELTA | EXPERTS,
    "nemotron_h": EXPERTS,
    "granitemoehybrid": {},
    "granitemoehybrid, dense": {"shared_intermediate_size": 64},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": EXPERTS,
}


def as_published(plain, options):
    """What mlx-lm requires of a config, where transformers now saves it otherwise or leaves it out."""
    config = json.loads((plain / "config.json").read_text())
    usual = {
        "rope_theta": 1e4,
        "rope_scaling": None,
        "partial_rotary_factor": 0.5,
        "block_dim": 128,
        "block_ff_dim": 64,
    }
    values = usual | config | {key: value for key, value in options.items() if key not in config}
    if config["model_type"].startswith("qwen3_5"):
        values["model_type"] = config["model_type"].removesuffix("_text")
    if config["model_type"] == "granitemoehybrid":
        values["layer_types"] = ["mamba", "attention", "mamba"]
    return values


def assert_near(folder, plain):
    """With 8 bits it stays near the original, whereas a tensor that is misread leaves nothing alike."""
    wanted = logprobs(plain, "none")
    assert np.median(np.abs(logprobs(folder, "none") - wanted)) < 0.1
    assert np.median(np.abs(logprobs(folder, "file") - wanted)) < 0.15
    assert inspect_model(str(folder), 1 << 30).weights_checked


@pytest.mark.parametrize("name", CONVERTED)
def test_each_family_in_the_layout_of_mlx_lm(name, tmp_path, tiny_model, monkeypatch):
    model_type, options = FAMILIES[name]
    monkeypatch.setitem(FAMILIES, name, (model_type, options := options | CONVERTED[name]))
    plain = write(name, tmp_path / "model", tiny_model, sizes=WIDE, save_original_format=name != "qwen3_5_moe")
    assert_near(convert(plain, 32, 8, config=as_published(plain, options))[0], plain)


def test_gpt_oss_keeps_its_mxfp4_experts_beside_affine_matrices(tmp_path, tiny_model):
    def as_mxfp4(tensors):
        for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
            words, scales = mx.quantize(mx.array(tensors.pop(name).mT.contiguous().numpy()), mode="mxfp4")
            tensors[f"{name}_blocks"] = torch.tensor(np.array(words).view(np.uint8).reshape(*scales.shape, 16))
            tensors[f"{name}_scales"] = torch.tensor(np.array(scales))

    edit(plain := write("gpt_oss", tmp_path / "model", tiny_model, sizes=WIDE), as_mxfp4)
    edit_json(plain / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_near(convert(plain, 32, 8)[0], plain)


def test_a_small_folder_stays_small(tmp_path):
    folder, _ = convert(write_tiny_model(tmp_path / "model", tie_word_embeddings=True, **EVEN), 64, 4)
    size = inspect_model(str(folder), 1 << 30).sizes.quants["file"].weight_bytes
    assert size < 1.05 * (folder / "model.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"mode": "nvfp4", "bits": 4, "group_size": 16}, 'mode "nvfp4"'),
        ({"bits": 4, "group_size": 64, "lm_head": {"bits": 7}}, "lm_head.bits 7"),
    ],
)
def test_other_modes_are_refused_by_the_config_alone(stated, words, folder):
    edit_json(folder / "config.json", quantization=stated)
    assert words in refusal(read_config(folder), check_config)


def test_parts_that_do_not_fit_are_named(tmp_path):
    folder, _ = convert(write_tiny_model(tmp_path / "model", **EVEN), 64, 4)
    edit(folder, lambda tensors: tensors.pop(f"{DOWN}biases"))
    assert f'{DOWN}biases" is missing' in refusal(folder)
    edit_json(folder / "config.json", quantization={"bits": 4, "group_size": 32})
    assert 'scales" has shape' in refusal(folder)
