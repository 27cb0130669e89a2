"""Each option of a family's config is obeyed as transformers obeys it, or refused."""

import json
from contextlib import suppress
from copy import deepcopy

import pytest
from transformers import AutoConfig

from kvell.backends.cpu import CpuBackend
from kvell.errors import ModelError
from kvell.models import load_model
from kvell.models.families import describe
from kvell.models.settings import Settings
from kvell.program.identity import _described
from kvell.program.layout import PageLayout
from tests.models.folders import edit_json, refusal
from tests.models.test_families import FAMILIES, LONGROPE, SIZES, YARN, write

SLIDING, FULL = "sliding_attention", "full_attention"
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
ROUTING = [{"routed_scaling_factor": 2.0}, {"norm_topk_prob": False}, {"num_experts_per_tok": 2}]
CHANGES = {
    "ministral": [{"sliding_window": 71}, {"layer_types": [FULL, SLIDING]}],
    "ministral3": [
        {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.2}},
        {"rope_parameters": YARN},
        {"sliding_window": 50},
    ],
    "phi3": [
        {"sliding_window": 301},
        {"max_position_embeddings": 4096},
        {"rope_parameters": LONGROPE | {"long_factor": [1.0, 3.0, 8.0]}},
        {"rope_parameters": LONGROPE | {"attention_factor": 1.01}},
    ],
    "smollm3": [{"no_rope_layers": [1, 1]}, {"no_rope_layers": [0, 0]}, {"no_rope_layers": [1, 0]}],
    "gemma3": [
        {"query_pre_attn_scalar": 21},
        {"sliding_window": 71},
        {"rope_parameters": None},
        {"rope_parameters": None, "rope_theta": 5e5},
        {"rope_parameters": None, "rope_local_base_freq": 500},
        {"layer_types": None, "sliding_window_pattern": 2},
    ],
    "gemma4, shared KV": [{"rms_norm_eps": 1e-5}, {"rope_parameters": {SLIDING: {}, FULL: PROPORTIONAL}}],
    "gemma4, experts": [{"top_k_experts": 2}],
    "gpt_oss": [{"swiglu_limit": 2.0}, {"swiglu_alpha": 1.5}, {"rope_parameters": YARN}, {"num_experts_per_tok": 2}],
    "deepseek_v3": [
        *ROUTING,
        {"n_group": 2},
        {"topk_group": 1},
        {"rope_interleave": False},
        {"rope_parameters": YARN | {"mscale": 0.9}},
        {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 0.5}},
        {"rope_parameters": YARN | {"mscale": 0.6, "mscale_all_dim": 0.6}},
    ],
    "glm4_moe": [*ROUTING, {"rope_parameters": {"partial_rotary_factor": 0.25}}],
    "qwen3_next": [
        {"norm_topk_prob": False},
        {"rms_norm_eps": 1e-5},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
    ],
    "nemotron_h": [*ROUTING, {"layer_norm_epsilon": 1e-4}],
    "granitemoehybrid": [{"position_embedding_type": "rope"}, {"residual_multiplier": 0.5}],
    "lfm2_moe": [*ROUTING, {"norm_eps": 1e-4}],
}
ONE_OF_EACH = {model_type: name for name, (model_type, _) in reversed(FAMILIES.items())}
ODD_VALUES = [None, True, -1, 0, 1, 1e-320, 1e308, 2**31 - 2, 10**400, float("inf"), "a\nb", [], [[]], {"a": 1}]


def saved(model_type, options):
    """With every default, as transformers writes it."""
    return json.loads(AutoConfig.for_model(model_type, **deepcopy(options)).to_json_string(use_diff=False))


def outline(values, folder):
    description = describe(Settings(folder / "config.json", values))
    assert not description.refusal
    return _described(description.program), description.context_length


@pytest.mark.parametrize("name", CHANGES)
def test_each_option_gives_keys_of_its_own(name, tmp_path, tiny_model):
    path = write(name, tmp_path, tiny_model) / "config.json"
    config, seen = json.loads(path.read_text()), {}
    for change in [{}, *CHANGES[name]]:
        path.write_text(json.dumps(config | change))
        assert seen.setdefault(CpuBackend(load_model(tmp_path).program, "int8", 1).fingerprint, change) is change


@pytest.mark.parametrize(
    "model_type",
    [
        *("gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss", "deepseek_v3", "glm4_moe", "glm4_moe_lite"),
        *("ministral", "ministral3", "phi3", "smollm3"),
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid", "lfm2", "lfm2_moe"),
    ],
)
@pytest.mark.parametrize("nulls", [{}, {"rope_parameters": None}], ids=["absent", "null"])
def test_defaults_are_those_of_transformers(model_type, nulls, tmp_path):
    given = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 8}
    given |= {"num_hidden_layers": 7, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | nulls
    if model_type == "gpt_oss":
        given["num_local_experts"] = 16
    elif model_type.startswith(("qwen", "lfm2_")):
        given |= {"num_experts": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    if model_type in ("granitemoehybrid", "lfm2_moe"):
        given["layer_types"] = [FULL, *["conv" if "lfm" in model_type else "linear_attention"] * 6]
    elif model_type.startswith(("deepseek", "glm", "nemotron")):
        given |= {"hybrid_override_pattern": "M*E-"} if "nemotron" in model_type else {}
        given |= {"n_routed_experts": 16, "moe_intermediate_size": 32, "num_experts_per_tok": 2}
    assert outline(given | {"model_type": model_type}, tmp_path) == outline(saved(model_type, given), tmp_path)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("deepseek_v3", {"norm_topk_prob": None}, {"norm_topk_prob": False}),
        ("deepseek_v3", {"rope_interleave": None}, {"rope_interleave": False}),
        ("deepseek_v3", {"rope_parameters": YARN | {"rope_type": "default"}}, {"rope_parameters": {}}),
        ("gemma3", {"hidden_act": "gelu_pytorch_tanh"}, {}),
        ("phi3", {"rope_parameters": LONGROPE | {"rope_type": "su"}}, {}),
    ],
)
def test_spellings_that_mean_the_same_to_transformers(name, one, other, tmp_path):
    config = saved(FAMILIES[name][0], SIZES | FAMILIES[name][1])
    assert outline(config | one, tmp_path) == outline(config | other, tmp_path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma3", {"hidden_activation": "gelu"}),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 8}}),
        ("gemma4_unified", {"use_bidirectional_attention": "all"}),
        ("gemma4_unified", {"rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ("gemma4_unified", {"per_layer_config": {"2": {"intermediate_size": 8}}}),
        ("gemma4, shared KV", {"per_layer_config": {"2": {"head_dim": 24}, "4": {"head_dim": 32}}}),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("deepseek_v3", {"routed_scaling_factor": 1e308}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"layer_types": [SLIDING, FULL] * 2}),
        ("nemotron_h", {"time_step_limit": [0.001, 0.1]}),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}),
        ("nemotron_h", {"sliding_window": 64}),
        ("granitemoehybrid", {"hidden_act": "gelu"}),
        ("lfm2", {"conv_L_cache": 99}),
        ("glm4_moe", {"sliding_window": 64}),
        ("ministral3", {"layer_types": [SLIDING, FULL]}),
        ("smollm3", {"final_logit_softcapping": 30.0}),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(name, change, tmp_path):
    edit_json(tmp_path / "config.json", **saved(FAMILIES[name][0], SIZES | FAMILIES[name][1]) | change)
    assert next(iter(change)) in refusal(tmp_path).removeprefix(str(tmp_path))


def test_a_model_without_attention_is_refused(tmp_path):
    edit_json(tmp_path / "config.json", **saved("lfm2", SIZES | {"layer_types": ["conv"] * 2}))
    assert "no layer has attention" in refusal(tmp_path)


def variants(config):
    for key, given in config.items():
        for value in [*ODD_VALUES, *(variants(given) if isinstance(given, dict) else ())]:
            yield config | {key: value}
        if given and isinstance(given, list):
            yield from (config | {key: [value, *given[1:]]} for value in ODD_VALUES)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [*ONE_OF_EACH.values(), "gemma4, experts", "wrapped"])
def test_no_value_of_any_key_escapes_as_another_error(name, tmp_path):
    model_type, options = FAMILIES["gemma3" if name == "wrapped" else name]
    config = saved(model_type, SIZES | options) | SIZES | options  # in both the saved and the published spelling
    if name == "wrapped":
        config = {"model_type": "gemma3", "text_config": SIZES, "tie_word_embeddings": True, "eos_token_id": 1}
    describe(Settings(tmp_path / "config.json", config))
    for values in variants(config):
        with suppress(ModelError):
            PageLayout.of(describe(Settings(tmp_path / "config.json", values)).program)
