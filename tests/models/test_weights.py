"""Safetensors files, shards and tied heads, whole and broken."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from safetensors.numpy import load_file

from kvell.models import load_model
from tests.models.folders import INDEX, contents, edit_json, edit_weights, refusal, split_into_shards
from tests.support.models import write_tiny_model

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


def rewrite_header(path: Path, edit: Callable[[dict[str, Any]], object], remainder: int = 0) -> None:
    """The data then starts `remainder` bytes past a multiple of 8."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    edit(header)
    text = json.dumps(header).encode()
    text += b" " * ((remainder - len(text)) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_weights_equal_those_of_the_safetensors_package(tmp_path: Path, dtype: str) -> None:
    folder = write_tiny_model(tmp_path, dtype=dtype, mlp_bias=True)
    stored, program = load_file(folder / "model.safetensors"), load_model(folder).program
    down = program.blocks[3].down
    assert down.weight.read().tobytes() == stored["model.layers.1.mlp.down_proj.weight"].tobytes()
    assert down.weight.read().shape == down.weight.shape == (64, 128)
    assert contents(down.bias) == contents(stored["model.layers.1.mlp.down_proj.bias"].astype(np.float32))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_tensor_is_mapped_alone_and_only_while_its_array_lives(folder: Path) -> None:
    def mapped_bytes() -> int:
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
        return sum(int(end, 16) - int(start, 16) for start, end in (line.split()[0].split("-") for line in lines))

    program = load_model(folder).program
    assert mapped_bytes() == 0
    array = program.embedding.read()
    assert array.nbytes <= mapped_bytes() < (folder / "model.safetensors").stat().st_size
    del array
    assert mapped_bytes() == 0


def test_misaligned_data_comes_back_aligned(folder: Path) -> None:
    expected = contents(load_model(folder).program)
    rewrite_header(folder / "model.safetensors", lambda header: None, remainder=1)
    program = load_model(folder).program
    assert program.embedding.read().ctypes.data % 2 == 0
    assert contents(program) == expected


def test_only_indexed_shards_are_read_and_a_missing_one_is_named(folder: Path) -> None:
    expected = contents(load_model(folder).program)
    shards = split_into_shards(folder)
    (folder / "consolidated.safetensors").write_bytes(b"reading this would fail")
    assert contents(load_model(folder).program) == expected
    shards[1].unlink()
    assert f"{shards[1].name} is missing" in refusal(folder)


@pytest.mark.parametrize("shard", ["../other.safetensors", "/other.safetensors", "weights.bin", "a\0.safetensors", 7])
def test_an_index_may_name_only_safetensors_files_in_the_folder(folder: Path, shard: object) -> None:
    (folder / "model.safetensors").rename(folder.parent / "other.safetensors")
    edit_json(folder / INDEX, weight_map=dict.fromkeys(load_file(folder.parent / "other.safetensors"), shard))
    assert "inside the folder" in refusal(folder)


def test_an_index_that_disagrees_with_its_shards(folder: Path) -> None:
    first, second, _ = split_into_shards(folder)
    first.write_bytes(second.read_bytes())
    assert f"{first.name} lacks {HEAD}" in refusal(folder)
    (folder / INDEX).write_text("{}")
    assert "weight_map is missing" in refusal(folder)


@pytest.mark.parametrize("names", [[EMBEDDING], [EMBEDDING, HEAD], [HEAD]])
def test_a_tied_head_is_the_embedding_under_either_name(tmp_path: Path, names: list[str]) -> None:
    folder = write_tiny_model(tmp_path, tie_word_embeddings=True)
    expected = contents(load_model(folder).program)
    edit_weights(folder, lambda weights: weights.update(dict.fromkeys(names, weights.pop(EMBEDDING))))
    program = load_model(folder).program
    assert program.head.weight is program.embedding
    assert contents(program) == expected


def test_a_stored_head_that_differs_wins_over_the_config(tmp_path: Path) -> None:
    def add_head_with_a_new_last_row(weights: dict[str, np.ndarray]) -> None:
        weights[HEAD] = weights[EMBEDDING].copy()
        weights[HEAD][-1] = 1

    folder = write_tiny_model(tmp_path, dtype="float32", tie_word_embeddings=True, vocab_size=5000)
    edit_weights(folder, add_head_with_a_new_last_row)
    assert (load_model(folder).program.head.weight.read()[-1] == 1).all()


def test_an_untied_model_needs_its_head(folder: Path) -> None:
    edit_weights(folder, lambda weights: weights.pop(HEAD))
    assert f"lack {HEAD}" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "array", "expected"),
    [
        (HEAD, np.zeros((320, 64), np.int8), 'type "I8"'),
        (HEAD, np.zeros((64, 320), np.float32), "shape [64, 320] but config.json implies [320, 64]"),
        (NORM, np.full(64, np.nan, np.float32), "NaN"),
        ("model.layers.0.self_attn.q_proj.bias", np.ones(64, np.float32), "no use for"),
    ],
)
def test_a_wrong_tensor_is_named(folder: Path, name: str, array: np.ndarray, expected: str) -> None:
    edit_weights(folder, lambda weights: weights.update({name: array}))
    assert name in refusal(folder)
    assert expected in refusal(folder)


def test_old_rope_tables_and_extra_heads_are_harmless(folder: Path) -> None:
    expected = contents(load_model(folder).program)
    extras = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8), "v_head.weight": np.ones((0, 3), np.int64)}
    edit_weights(folder, lambda weights: weights.update(extras))
    assert contents(load_model(folder).program) == expected


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (lambda data: b"<!DOCTYPE html><title>Sign in</title>", "does not start with a header"),
        (lambda data: bytes(len(data)), "not JSON"),
        (lambda data: data[:8] + b"\xff" + data[9:], "not JSON"),
        (lambda data: (2).to_bytes(8, "little") + b"[]", "not a JSON object"),
    ],
)
def test_a_damaged_file_is_named(folder: Path, damage: Callable[[bytes], bytes], expected: str) -> None:
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert str(path) in refusal(folder)
    assert expected in refusal(folder)


@pytest.mark.parametrize(
    "entry",
    [
        {"data_offsets": [0, 128]},  # on top of another tensor
        {"data_offsets": [-128, 0]},
        {"data_offsets": [0]},
        {"shape": [65]},
        {"shape": [64.0]},
        {"dtype": None},
    ],
)
def test_a_malformed_header_entry(folder: Path, entry: dict[str, Any]) -> None:
    rewrite_header(folder / "model.safetensors", lambda header: header[NORM].update(entry))
    assert "not a valid safetensors file" in refusal(folder)


def test_pickled_weights_are_not_read(folder: Path) -> None:
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "as safetensors" in refusal(folder)


def test_a_file_that_changes_after_its_header_was_read(folder: Path) -> None:
    weight = load_model(folder).program.embedding
    (folder / "model.safetensors").write_bytes(b"gone")
    assert "shrank" in refusal(weight, type(weight).read)
    (folder / "model.safetensors").unlink()
    assert "is missing" in refusal(weight, type(weight).read)
