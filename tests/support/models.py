"""Models for tests: a small real one, and random ones that take milliseconds to write."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvell.models import find_model

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # ids 0 to 2, as in SMALL_MODEL
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@cache
def small_model_folder() -> Path:
    return find_model(SMALL_MODEL)


def write_tiny_model(folder: Path, *, dtype: str = "bfloat16", seed: int = 0, **config_overrides: Any) -> Path:
    """A random Llama with a byte-level tokenizer (so `vocab_size` is at least 259) and a ChatML template."""
    folder.mkdir(parents=True, exist_ok=True)
    config = _TINY_CONFIG | {"dtype": dtype} | config_overrides
    weights = _random_weights(config, np.random.default_rng(seed))
    save_file({name: array.astype(dtype) for name, array in weights.items()}, folder / "model.safetensors")
    _byte_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": _CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _random_weights(config: dict[str, Any], random: np.random.Generator) -> dict[str, np.ndarray]:
    """Each projection keeps unit variance, and logits have a standard deviation near 2."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_size = (config["num_key_value_heads"] or heads) * head_dim
    weights = {}

    def linear(name: str, outputs: int, inputs: int, bias: bool | None = False, gain: float = 1.0) -> None:
        weights[f"{name}.weight"] = random.standard_normal((outputs, inputs), np.float32) * (gain * inputs**-0.5)
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.3, outputs)

    def norm(name: str) -> None:
        weights[f"{name}.weight"] = random.uniform(0.6, 1.4, hidden)

    linear("model.embed_tokens", config["vocab_size"], hidden, gain=2)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", heads * head_dim, hidden, config.get("attention_bias"), gain=1.5)
        linear(f"{layer}.self_attn.k_proj", kv_size, hidden, config.get("attention_bias"))
        linear(f"{layer}.self_attn.v_proj", kv_size, hidden, config.get("attention_bias"))
        linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, config.get("attention_bias"))
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.up_proj", inner, hidden, config.get("mlp_bias"))
        linear(f"{layer}.mlp.down_proj", hidden, inner, config.get("mlp_bias"))
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden, gain=2)
    return weights


def _byte_tokenizer(vocab_size: int) -> Tokenizer:
    """The special tokens, the 256 bytes, then letter pairs. Ids past those (935) have no token, like padding rows."""
    tokens = _SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    assert vocab_size >= len(tokens), "every byte needs a token"
    letters = "etaoinshrdlcumwfgypbvkjxqz"
    merges = [(first, second) for first in letters for second in letters][: vocab_size - len(tokens)]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return tokenizer
