"""config.json and generation_config.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from kvell.errors import ModelError
from kvell.models import load_model
from tests.models.folders import contents, edit_json, refusal
from tests.support.models import small_model_folder, write_tiny_model


def test_the_small_model() -> None:
    model = load_model(small_model_folder())
    program = model.program
    assert [(block.heads, block.kv_heads, block.head_dim) for block in program.attending] == [(9, 3, 64)] * 30
    assert (program.vocab_size, model.context_length, model.eos_token_ids) == (49152, 8192, {2})
    assert (model.sampling_defaults, model.max_new_tokens) == ({}, None)
    assert program.head.weight is program.embedding


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "gpt2"}, 'model_type "gpt2" is not supported'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, 'hidden_act "gelu" is not supported'),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"sliding_window": 128}, "sliding_window 128"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "spiral", "factor": 2}}, 'rope_scaling.rope_type "spiral" is not supported'),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.short_factor is missing"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"full_attention": {"rope_type": "default"}}}, "full_attention"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_theta": 1e300}, "do not fit float32"),
        ({"hidden_size": "64"}, 'hidden_size is "64"'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"num_key_value_heads": 3}, "a divisor of num_attention_heads"),
        ({"head_dim": 15}, "head_dim is 15"),
        ({"head_dim": 32}, "q_proj.weight has shape [64, 64] but config.json implies [128, 64]"),
        ({"num_key_value_heads": 4}, "k_proj.weight has shape"),
        ({"intermediate_size": 96}, "gate_proj.weight has shape"),
        ({"vocab_size": 321}, "set its vocab_size to 320"),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"num_hidden_layers": 1}, 'hold "model.layers.1.'),
        ({"attention_bias": True}, "lack model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_cannot_run_is_refused_by_name(folder: Path, changes: dict[str, Any], expected: str) -> None:
    edit_json(folder / "config.json", **changes)
    assert expected in refusal(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 2048, "quantization_config": None, "rope_scaling": None, "head_dim": None},
        {"sliding_window": 128, "use_sliding_window": False},
        {"hidden_size": 64.0, "pretraining_tp": 2, "attention_dropout": 0.1, "architectures": None},
    ],
)
def test_options_without_effect_are_accepted(folder: Path, changes: dict[str, Any]) -> None:
    expected = contents(load_model(folder).program)
    edit_json(folder / "config.json", **changes)
    assert contents(load_model(folder).program) == expected


@pytest.mark.parametrize("kind", ["llama3", "yarn"])
def test_no_value_of_any_key_escapes_as_another_error(tmp_path: Path, kind: str) -> None:
    rope = {"rope_type": kind, "factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "beta_fast": 32}
    rope |= {"rope_theta": 500, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 64}
    path = write_tiny_model(tmp_path, head_dim=16, rope_parameters=rope) / "config.json"
    config = json.loads(path.read_text())
    for value in [None, True, -1, 0, 1, 1e-320, 1e308, 2**31 - 2, 10**400, float("inf"), "a\nb", [], [[]], {"a": 1}]:
        for changes in [{key: value} for key in config] + [{"rope_parameters": rope | {key: value}} for key in rope]:
            path.write_text(json.dumps(config | changes))
            with suppress(ModelError):
                load_model(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder: Path, encoding: str) -> None:
    path = folder / "config.json"
    expected = contents(load_model(folder).program)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert contents(load_model(folder).program) == expected


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1,\n}', "line"),
        (b'{"a": "\xe9"}', "not valid JSON"),
        (b"[1]", "must hold a JSON object"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_json_file_is_named(folder: Path, file: str, data: bytes, expected: str) -> None:
    (folder / file).write_bytes(data)
    assert str(folder / file) in refusal(folder)
    assert expected in refusal(folder)


def test_a_missing_or_unreadable_config(tmp_path: Path) -> None:
    assert "has no config.json" in refusal(tmp_path)
    (tmp_path / "config.json").mkdir()
    assert "cannot read" in refusal(tmp_path)


def test_the_generation_config_gives_defaults_and_overrides_the_end_tokens(folder: Path) -> None:
    assert load_model(folder).eos_token_ids == {2}
    sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    edit_json(folder / "generation_config.json", eos_token_id=[0, 7], max_new_tokens=99, num_beams=1, **sampling)
    model = load_model(folder)
    assert (model.sampling_defaults, model.eos_token_ids, model.max_new_tokens) == (sampling, {0, 7}, 99)
    assert type(model.sampling_defaults["top_k"]) is int

    edit_json(folder / "generation_config.json", do_sample=False, eos_token_id=None)
    model = load_model(folder)
    assert (model.sampling_defaults["temperature"], model.eos_token_ids) == (0, {2})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("min_p", "0.1"),
        ("repetition_penalty", 0),
        ("do_sample", "no"),
        ("max_new_tokens", 0),
        ("eos_token_id", 320),
        ("eos_token_id", [2, None]),
    ],
)
def test_a_bad_generation_value_is_named(folder: Path, key: str, value: object) -> None:
    edit_json(folder / "generation_config.json", **{key: value})
    assert f"generation_config.json: {key} is" in refusal(folder)
