"""From a name to a GGUF model: files, splits, folders, Ollama's store and the Hub."""

import hashlib
import json
import shutil
import threading

import numpy as np
import pytest

from kvell import LLM, SamplingParams
from kvell.engine.inspection import inspect_model
from kvell.models import find_model, load_model
from kvell.models.gguf import ollama
from kvell.models.gguf.names import choose, models_among
from tests.models.folders import contents, refusal
from tests.models.gguf.files import SAMPLES, edited, read, whole_model, write
from tests.models.test_hub import MODEL, Hub

LAYER = "application/vnd.ollama.image."


def loaded(name):
    return contents(load_model(find_model(str(name))).program)


def split(path, **options):
    whole_model(path, split_max_tensors=14, **options)
    return sorted(path.parent.glob(f"{path.stem}-0*"))


def test_a_file_of_any_name_and_a_folder_with_one_model(tmp_path):
    wanted = loaded(SAMPLES / "llama.gguf")
    for name in ("blob", "model.gguf", "mmproj-model-f16.gguf", "imatrix.gguf"):
        shutil.copy(SAMPLES / ("llama.gguf" if name in ("blob", "model.gguf") else "qwen2.gguf"), tmp_path / name)
    (tmp_path / "config.json").write_text("{}")
    assert loaded(tmp_path / "blob") == loaded(tmp_path) == wanted
    assert load_model(tmp_path).folder == tmp_path / "model.gguf"
    shutil.copy(SAMPLES / "qwen2.gguf", tmp_path / "other.gguf")
    assert "name one of its files: model.gguf, other.gguf" in refusal(tmp_path)
    assert "there is no file" in refusal(str(tmp_path / "absent.gguf"), find_model)


def test_safetensors_win_over_gguf_files_beside_them(folder):
    shutil.copy(SAMPLES / "llama.gguf", folder)
    assert load_model(folder).folder == folder


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_names_a_split_model(small_first_shard, tmp_path):
    parts = split(tmp_path / "parts" / "m.gguf", small_first_shard=small_first_shard)
    wanted = loaded(whole_model(tmp_path / "m.gguf"))
    assert len(parts) > 2 and all(loaded(name) == wanted for name in (*parts, parts[0].parent))
    assert load_model(parts[-1]).folder == parts[0]


def test_parts_that_are_missing_swapped_or_renamed(tmp_path):
    first, second, third = split(tmp_path / "m.gguf")
    assert "in 3 files; name them as the split did" in refusal(shutil.copy(first, tmp_path / "renamed"))
    shutil.copy(third, second)
    assert f"{second} says that it is part 3" in refusal(first)
    second.unlink()
    assert f"{second} is missing" in refusal(third)


def test_it_chats_and_drafts(tmp_path):
    model, greedy = whole_model(tmp_path / "m.gguf"), SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    answers = []
    for draft in ("off", str(split(tmp_path / "draft.gguf")[1])):
        with LLM(model, draft=draft, quant="none", device="cpu", threads=1, kv_cache="8MiB") as llm:
            answers.append(llm.chat([{"role": "user", "content": "Hello"}], greedy)[0].token_ids)
    assert answers[0] == answers[1] and len({*answers[0]}) > 1


def test_defaults_and_end_tokens_come_from_the_file(tmp_path):
    keys = {"general.sampling.temp": 0.7, "general.sampling.top_k": 20, "general.sampling.penalty_repeat": 1.05}
    model = load_model(whole_model(tmp_path / "m.gguf", keys | {"tokenizer.ggml.eot_token_id": 7}))
    assert model.sampling_defaults == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}
    assert model.eos_token_ids >= {2, 7}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    (tmp_path / "store" / "blobs").mkdir(parents=True)
    return tmp_path / "store"


def pull(store, place, **layers):
    listed = []
    for kind, data in layers.items():
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        listed.append({"mediaType": LAYER + kind, "digest": f"sha256:{digest}", "size": len(data)})
    (manifest := store / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest


def test_ollamas_names(store):
    places = {
        "registry.ollama.ai/library/tiny/latest": ("llama", ["tiny", "tiny:latest", "library/tiny", "TINY"]),
        "registry.ollama.ai/library/tiny/1b-q4_K_M": ("qwen2", ["tiny:1b-q4_K_M", "tiny:1b-q4_k_m"]),
        "registry.ollama.ai/someone/tiny/latest": ("qwen3", ["someone/tiny"]),
        "hf.co/owner/Tiny-GGUF/Q8_0": ("phi3", ["hf.co/owner/Tiny-GGUF:Q8_0"]),
    }
    assert "there are no Ollama models" in refusal("ollama:tiny", find_model)
    for place, (sample, _) in places.items():
        pull(store, place, model=(SAMPLES / f"{sample}.gguf").read_bytes(), template=b"{{ .Prompt }}")
    for sample, names in places.values():
        assert all(loaded(f"ollama:{name}") == loaded(SAMPLES / f"{sample}.gguf") for name in names)
    assert load_model(find_model("ollama:tiny")).folder.parent == store / "blobs"
    known = "ollama:hf.co/owner/Tiny-GGUF:Q8_0, ollama:someone/tiny:latest, ollama:tiny:1b-q4_K_M, ollama:tiny:latest"
    assert refusal("ollama:tiny:7b", find_model).endswith(known)
    for name in ("ollama:", "ollama:../tiny", "ollama:tiny:../x"):
        assert "is no name of an Ollama model" in refusal(name, find_model)


def test_without_the_variable_the_users_store_comes_before_the_services(store, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "_USUAL_STORES", (ollama._USUAL_STORES[0], str(store)))
    place = "registry.ollama.ai/library/tiny/latest"
    assert pull(store, place) == find_model("ollama:tiny")
    assert pull(tmp_path / ".ollama" / "models", place) == find_model("ollama:tiny")


def test_ollamas_parameters_override_the_files_for_that_tag_only(store, tmp_path):
    model = whole_model(tmp_path / "m.gguf", {"general.sampling.temp": 0.7, "general.sampling.top_k": 20}).read_bytes()
    parameters = {"temperature": 0.2, "repeat_penalty": 1.1, "num_predict": 50, "stop": ["<|im_end|>"]}
    pull(store, "registry.ollama.ai/library/tiny/cold", model=model, params=json.dumps(parameters).encode())
    pull(store, "registry.ollama.ai/library/tiny/latest", model=model, params=b'{"num_predict": -1}')
    cold, usual = (load_model(find_model(name)) for name in ("ollama:tiny:cold", "ollama:tiny"))
    assert (cold.sampling_defaults, cold.max_new_tokens) == (
        {"temperature": 0.2, "top_k": 20, "repetition_penalty": 1.1},
        50,
    )
    assert (usual.sampling_defaults, usual.max_new_tokens) == ({"temperature": 0.7, "top_k": 20}, None)
    assert inspect_model("ollama:tiny", 1 << 30).loads


def test_a_default_out_of_range_is_left_out_with_a_warning(store, tmp_path, caplog):
    model = whole_model(tmp_path / "m.gguf", {"general.sampling.temp": -1.0, "general.sampling.top_k": 20}).read_bytes()
    manifest = pull(store, "registry.ollama.ai/library/tiny/latest", model=model, params=b'{"repeat_penalty": 0}')
    assert load_model(manifest).sampling_defaults == {"top_k": 20}
    assert "general.sampling.temp is -1.0" in caplog.text and "repeat_penalty is 0" in caplog.text


def test_ollamas_own_spelling_gets_a_hint():
    assert "write ollama:qwen3:4b" in refusal("qwen3:4b", find_model)


def test_manifests_that_cannot_be_used(store):
    model, place = (SAMPLES / "llama.gguf").read_bytes(), "registry.ollama.ai/library/tiny/latest"
    assert "LoRA adapter" in refusal(pull(store, place, model=model, adapter=b"x"))
    assert "no GGUF weights" in refusal(pull(store, place, params=b"{}"))
    manifest = pull(store, place, model=model)
    blob = load_model(manifest).folder.rename(store / "outside")
    assert "run `ollama pull tiny:latest` again" in refusal(manifest)
    (store / "blobs" / "sha256-").mkdir()
    manifest.write_text(
        json.dumps({"layers": [{"mediaType": LAYER + "model", "digest": f"sha256:/../../{blob.name}"}]})
    )
    assert "64 hexadecimal digits" in refusal(manifest)


def renamed(values, spellings):
    for usual, own in spellings.items():
        values = {key.replace(usual, own): value for key, value in values.items()}
    return values


@pytest.mark.parametrize(
    ("name", "spellings", "keys"),
    [
        (
            "gpt-oss",
            {"gpt-oss": "gptoss", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention": "ffn"},
            {
                "general.architecture": "gptoss",
                "gptoss.rope.scaling.type": None,
                "gptoss.rope.scaling.yarn_truncate": None,
            },
        ),
        ("gemma3", {"rope.freq_base_swa": "rope.local.freq_base"}, {"gemma3.rope.freq_base": None}),
        ("mistral3", {"yarn_log_multiplier": "mscale_all_dim", "attention.temperature_scale": "rope.scaling_beta"}, {}),
        (
            "qwen35moe",
            {"ssm_dt.bias": "ssm_dt"},
            {"qwen35moe.attention.head_count_kv": [0, 2, 2], "qwen35moe.attention.recurrent_layers": None},
        ),
        ("lfm2", {"token_embd_norm": "output_norm"}, {"lfm2.feed_forward_length": 24}),
        (
            "nemotron_h_moe",
            {"latent_down": "latent_in", "latent_up": "latent_out"},
            {"nemotron_h_moe.moe_latent_size": None},
        ),
        ("deepseek2-glm", {"deepseek2": "glm4moelite"}, {"general.architecture": "glm4moelite"}),
    ],
)
def test_the_spellings_of_ollamas_converter_and_its_bundled_towers(name, spellings, keys, tmp_path, caplog):
    metadata, tensors = (renamed(each, spellings) for each in read(name))
    towers = dict.fromkeys(("v.blk.0.attn_q.weight", "mm.input_projection.weight"), np.ones((4, 4), np.int8))
    assert loaded(write(tmp_path / "blob", metadata | keys, tensors | towers)) == loaded(SAMPLES / f"{name}.gguf")
    assert "Only the text model" in caplog.text and "does not know" not in caplog.text


def test_early_files_with_latent_attentions_expansion_in_one_piece(tmp_path):
    _, stored = read("deepseek2")
    tensors = {}
    for layer in ("blk.0", "blk.1"):
        keys, values = (f"{layer}.attn_{each}_b.weight" for each in "kv")
        whole = np.concatenate([stored[keys].swapaxes(1, 2), stored[values]], axis=1).reshape(-1, 32)
        tensors |= {keys: None, values: None, f"{layer}.attn_kv_b.weight": whole}
    sizes = {"deepseek2.attention.key_length": 10, "deepseek2.attention.value_length": 8}
    assert loaded(edited(tmp_path / "m.gguf", "deepseek2", sizes, tensors)) == loaded(SAMPLES / "deepseek2.gguf")


OFFERED = [
    *(f"Tiny-Q4-{tag}.gguf" for tag in ("BF16", "F16", "Q4_K_M", "UD-Q4_K_M", "UD-Q4_K_XL", "Q4_0", "Q4_0_4_4")),
    *("tiny.iq4_xs.gguf", "mmproj-F32.gguf", "mtp-Tiny-Q6_K.gguf", "imatrix_unsloth.gguf", "README.md"),
    *(f"Q8_0/Tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        (None, "Tiny-Q4-Q4_K_M.gguf"),
        ("f16", "Tiny-Q4-F16.gguf"),
        ("Q4_0", "Tiny-Q4-Q4_0.gguf"),
        ("Q4_K_XL", "Tiny-Q4-UD-Q4_K_XL.gguf"),
        ("UD-Q4_K_M", "Tiny-Q4-UD-Q4_K_M.gguf"),
        ("IQ4_XS", "tiny.iq4_xs.gguf"),
        ("tiny.iq4_xs.gguf", "tiny.iq4_xs.gguf"),
        ("Q8_0", "Q8_0/Tiny-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_a_tag_chooses_one_model(tag, file):
    assert choose(models_among(OFFERED), tag, MODEL) == file


@pytest.mark.parametrize(("tag", "words"), [("F32", "has no F32"), ("Q6_K", "has no Q6_K"), ("Q4", "several files")])
def test_a_tag_that_chooses_none_or_several(tag, words):
    assert words in refusal(tag, lambda tag: choose(models_among(OFFERED), tag, MODEL))


@pytest.fixture
def hub(tmp_path):
    folder = tmp_path / "repository"
    whole_model(folder / "tiny-Q4_K_M.gguf", seed=1)
    whole_model(folder / "tiny-F16.gguf", {"llama.attention.causal": False})
    split(folder / "Q8_0" / "tiny-Q8_0.gguf")
    with Hub(folder, tmp_path / "home") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_tag_fetches_only_its_parts_resumes_and_is_then_used_without_the_client(hub):
    first, second, third = (f"Q8_0/{path.name}" for path in sorted(hub.folder.glob("Q8_0/*")))
    found, _ = hub.find(f"{MODEL}:q8_0")
    assert hub.sent == [first, second, third] and loaded(found) == loaded(hub.folder / first)
    assert hub.find(f"hf.co/{MODEL}:Q8_0") == (found, False)
    next(hub.home.rglob("*-00002-*")).unlink()
    assert hub.find(f"{MODEL}:Q8_0") == (found, True)

    # The cached tag is not what the name alone stands for.
    (hub.folder / "config.json").write_text("{}")
    found, _ = hub.find()
    assert hub.sent == ["tiny-Q4_K_M.gguf"] and hub.find(f"{MODEL}:latest") == (found, False)


def test_a_cached_file_that_fits_loosely_does_not_stand_in_for_the_exact_one(hub):
    whole_model(hub.folder / "tiny-UD-Q4_K_M.gguf")
    whole_model(hub.folder / "tiny-UD-Q5_K_XL.gguf")
    assert hub.find(f"{MODEL}:UD-Q4_K_M")[0].endswith("tiny-UD-Q4_K_M.gguf")
    assert hub.find(f"{MODEL}:Q4_K_M")[0].endswith("tiny-Q4_K_M.gguf")
    found, _ = hub.find(f"{MODEL}:Q5_K_XL")
    assert hub.find(f"{MODEL}:Q5_K_XL") == (found, False)


def test_what_cannot_be_used_is_not_fetched(hub):
    assert hub.find(f"{MODEL}:Q5_K_M")[0].endswith("with one of F16, Q4_K_M, Q8_0")
    assert hub.find(f"{MODEL}:F16")[0].startswith(f"{MODEL}/tiny-F16.gguf: llama.attention.causal") and not hub.sent
    (hub.folder / "tiny-Q4_K_M.gguf").unlink()
    next(hub.folder.glob("Q8_0/*-00002-*")).unlink()
    assert "lacks the part Q8_0/tiny-Q8_0-00002-of-00003.gguf" in hub.find()[0] and not hub.sent


def test_inspecting_on_the_hub_fetches_only_headers(hub):
    report = json.loads(hub.run("-m", "kvell", "inspect", f"{MODEL}:Q8_0", "--json"))
    assert report["loads"] and report["tool_format"] == "hermes" and report["model_type"] == "llama" and not hub.sent
    assert report["download_bytes"] == sum(path.stat().st_size for path in hub.folder.glob("Q8_0/*"))
    assert (
        report["sizes"]["kv_bytes_per_token"]
        == inspect_model(str(hub.folder / "Q8_0"), 1 << 30).sizes.kv_bytes_per_token
    )
