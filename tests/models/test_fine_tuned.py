"""Folders as training, merging and resaving leave them: each works, or its message names the cause."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from kvell.models import load_model
from tests.models.folders import INDEX, contents, edit_json, edit_weights, refusal, split_into_shards
from tests.support.models import write_tiny_model

QUERY = "model.layers.0.self_attn.q_proj"


def write_adapter(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    (folder / "adapter_model.safetensors").write_bytes(b"never read")


def rename_tensors(folder: Path, rename) -> None:
    edit_weights(folder, lambda weights: weights.update({rename(name): weights.pop(name) for name in [*weights]}))


def test_an_adapter_beside_the_weights_is_refused_until_the_user_decides(folder):
    expected = contents(load_model(folder).program)
    write_adapter(folder)
    assert "merge_and_unload" in refusal(folder) and "remove adapter_config.json" in refusal(folder)
    (folder / "adapter_config.json").unlink()
    assert contents(load_model(folder).program) == expected


@pytest.mark.parametrize("place", [".", "checkpoint-500"])
def test_an_adapter_alone_is_named(tmp_path, place):
    write_adapter(tmp_path / place)
    assert "adapter" in refusal(tmp_path).replace(str(tmp_path), "")
    assert "merge_and_unload" in refusal(tmp_path) and "remove" not in refusal(tmp_path)


@pytest.mark.parametrize("part", ["base_layer.weight", "lora_A.default.weight"])
def test_a_model_saved_with_its_adapter_attached(folder, part):
    edit_weights(folder, lambda weights: weights.update({f"base_model.model.{QUERY}.{part}": np.ones((2, 64))}))
    assert "adapter still attached" in refusal(folder)


@pytest.mark.parametrize("has_config", [False, True])
def test_a_trainers_output_folder_points_to_its_last_checkpoint(tmp_path, has_config):
    for step in (500, 1000):
        last = write_tiny_model(tmp_path / f"checkpoint-{step}")
    if has_config:
        shutil.copy(last / "config.json", tmp_path)
    assert refusal(tmp_path).endswith(f"such as {last}")


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"base_model.model.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: name.replace("layers.1.", "layers.1._fsdp_wrapped_module._checkpoint_wrapped_module."),
        lambda name: name.removeprefix("model."),
    ],
)
def test_wrappers_in_the_names_change_nothing(folder, rename):
    expected = contents(load_model(folder).program)
    rename_tensors(folder, rename)
    assert contents(load_model(folder).program) == expected


def test_whole_shards_need_no_index(folder):
    expected = contents(load_model(folder).program)
    first, second, _ = split_into_shards(folder)
    shutil.copy(first, folder / "model-00001-of-00002.safetensors")  # the rest of an earlier save is gone
    edit_json(folder / INDEX, weight_map={"lm_head.weight": "model-00001-of-00009.safetensors"})
    assert contents(load_model(folder).program) == expected
    (folder / INDEX).unlink()
    assert contents(load_model(folder).program) == expected

    shutil.copy(first, folder / "model-00002-of-00002.safetensors")
    assert "two sets of shards" in refusal(folder)
    second.unlink()
    assert "both hold" in refusal(folder)
    for shard in folder.glob("*-of-00002.safetensors"):
        shard.unlink()
    assert "2 of 3 shards" in refusal(folder)


def test_what_transformers_leaves_when_it_saves_over_a_folder(folder, caplog):
    expected = contents(load_model(folder).program)
    model = AutoModelForCausalLM.from_pretrained(shutil.copytree(folder, folder.parent / "copy"))
    model.save_pretrained(folder, max_shard_size="100KB")  # model.safetensors stays
    assert contents(load_model(folder).program) == expected
    assert "both model.safetensors and shards" in caplog.text
    caplog.clear()
    model.save_pretrained(folder)  # the index stays
    assert contents(load_model(folder).program) == expected
    assert "shards" not in caplog.text


def test_weights_under_another_name(folder):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert '"model.fp16.safetensors"' in refusal(folder) and "rename it" in refusal(folder)


@pytest.mark.parametrize("tied", [False, True])
def test_a_config_from_before_the_embedding_grew(tmp_path, tied):
    folder = write_tiny_model(tmp_path, vocab_size=325, tie_word_embeddings=tied)
    edit_json(folder / "config.json", vocab_size=320)
    assert "set its vocab_size to 325" in refusal(folder)


def test_a_config_that_forgot_the_tied_head(tmp_path):
    edit_json(write_tiny_model(tmp_path, tie_word_embeddings=True) / "config.json", tie_word_embeddings=False)
    assert "set tie_word_embeddings to true" in refusal(tmp_path)
