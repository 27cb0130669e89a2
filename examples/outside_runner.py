"""A Llama runner in NumPy and `kvell.ops`, with `kvell.scheduler` deciding what each step computes and where.

python examples/outside_runner.py "What is the capital of France?" "What is gravity?"
"""

import json
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from kvell import ops
from kvell.scheduler import ModelSettings, QueryAdd, QueryUpdate, Settings, create_scheduler

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = 16
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Llama:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.weights = {name: w.astype(np.float32) for name, w in load_file(folder / "model.safetensors").items()}
        self.dim = self.config["hidden_size"] // self.config["num_attention_heads"]

    def step(self, spans, pools):
        """Each span is (tokens, page table, start, end). Stores their KV, and returns each one's next token."""
        positions = np.concatenate([np.arange(start, end) for _, _, start, end in spans])
        pages = np.concatenate([table[np.arange(start, end) // PAGE] for _, table, start, end in spans])
        slots = pages * PAGE + positions % PAGE
        query_ends = np.cumsum([0] + [end - start for _, _, start, end in spans])
        key_ends = np.cumsum([0] + [end for *_, end in spans])
        width = max(len(table) for _, table, _, _ in spans)
        tables = np.stack([np.pad(table, (0, width - len(table))) for _, table, _, _ in spans])

        embedding = self.weights["model.embed_tokens.weight"]
        x = embedding[np.concatenate([tokens[start:end] for tokens, _, start, end in spans])]
        for index, (keys, values) in enumerate(zip(pools.k_cache[0], pools.v_cache[0], strict=True)):
            layer = f"model.layers.{index}"
            h = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (self.linear(h, f"{layer}.self_attn.{n}_proj").reshape(len(x), -1, self.dim) for n in "qkv")
            ops.destindex_copy_kv(self.rope(k, positions), slots, keys.reshape(-1, *k.shape[1:]))
            ops.destindex_copy_kv(v, slots, values.reshape(-1, *v.shape[1:]))
            q = self.rope(q, positions)
            h = ops.varlen_attention(q, keys, values, query_ends, key_ends, causal=True, block_table=tables)
            x = x + self.linear(h.reshape(len(x), -1), f"{layer}.self_attn.o_proj")
            h = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = self.linear(h, f"{layer}.mlp.gate_proj"), self.linear(h, f"{layer}.mlp.up_proj")
            x = x + self.linear(gate * (1 + np.tanh(gate / 2)) / 2 * up, f"{layer}.mlp.down_proj")
        return (self.norm(x[query_ends[1:] - 1], "model.norm") @ embedding.T).argmax(axis=1).tolist()

    def linear(self, x, name):
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x, name):
        scale = np.sqrt((x * x).mean(axis=1, keepdims=True) + self.config["rms_norm_eps"])
        return x / scale * self.weights[f"{name}.weight"]

    def rope(self, x, positions):
        angles = positions[:, None, None] * self.config["rope_theta"] ** (-np.arange(0, self.dim, 2) / self.dim)
        cos, sin, (a, b) = np.cos(angles), np.sin(angles), np.split(x, 2, axis=2)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=2, dtype=np.float32)


def answer(folder, questions, max_tokens=40):
    """For each question, the greedy answer and the number of prompt tokens that came from the cache."""
    model, tokenizer = Llama(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    shape = ModelSettings(
        model_path=folder,
        layer_count=model.config["num_hidden_layers"],
        num_k_heads=model.config["num_key_value_heads"],
        k_head_dim=model.dim,
        bytes_per_kv_cache_element=4,
    )
    settings = Settings(model_name=MODEL, model_settings=shape, page_size=PAGE, gpu_memory_size=256 << 20)
    with create_scheduler(settings) as scheduler:
        pools, outputs, cached = scheduler.get_inference_context(), {}, {}
        for question in questions:
            prompt = tokenizer.encode(CHAT.format(question)).ids
            query = QueryAdd(prompt, len(prompt), len(prompt) + max_tokens, [[model.config["eos_token_id"]]])
            outputs[scheduler.add_query(query)] = []

        updates = []
        while (batch := scheduler.update_last_batch(updates)).query_ids:
            row = {query: index for index, query in enumerate(batch.query_ids)}
            work = list(batch.prefill_mini_batches)
            for query in (query for decodes in batch.decode_mini_batches for query in decodes):
                work.append((query, batch.query_lengths[row[query]] + len(outputs[query]) - 1, 1))
            spans = [(batch.query_tokens[row[q]], batch.block_indexes[row[q]], at, at + n) for q, at, n in work]

            updates = []
            for (query, start, length), token in zip(work, model.step(spans, pools), strict=True):
                cached.setdefault(query, start)
                reading = start + length < batch.query_lengths[row[query]]
                if not reading:
                    outputs[query].append(token)
                done = any(outputs[query][-len(stop) :] == stop for stop in batch.stop_criteria[row[query]])
                updates.append(QueryUpdate(query, True, reading, done, start + length, token))
    return [(tokenizer.decode(tokens), cached[query]) for query, tokens in outputs.items()]


if __name__ == "__main__":
    downloaded = Path(snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer.json", "model.safetensors"]))
    for text, reused in answer(downloaded, sys.argv[1:] or ["What is the capital of France?", "What is gravity?"]):
        print(f"[{reused} tokens cached] {text}")
