"""The interpreter accepts more than the compiler does, so each kernel is also compiled, down to machine code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from triton.runtime.jit import KernelInterface

from kvell.kernels import cuda
from tests.models.test_families import FAMILIES, SIZES, write

SHARED_BYTES = 99 << 10  # what one program may have on the smallest Ampere and Ada GPUs
INLINED = {"_locate", "_input_at"}
WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
REAL_HEADS = {
    "mixtral": {"head_dim": 128},
    "gpt_oss": {"head_dim": 64},
    "qwen3_5": {"head_dim": 128, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": {"head_dim": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "moe_intermediate_size": 128},
    "gemma4, shared KV": {"head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 32},
    "deepseek_v3": {
        "moe_intermediate_size": 128,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "num_key_value_heads": 8,
    },
}


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles_and_serving_needs_only_those_of_the_warm_up(
    architecture, tmp_path, tiny_model, monkeypatch
):
    models = []
    for name, heads in REAL_HEADS.items():
        monkeypatch.setitem(FAMILIES, name, (FAMILIES[name][0], FAMILIES[name][1] | heads))
        models.append(write(name, tmp_path / name, tiny_model, torch.bfloat16, WIDE))
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compile_kernels", str(architecture), *models],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "triton")},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    members = [
        member
        for module in (cuda.attention, cuda.elementwise, cuda.experts, cuda.recurrent)
        for member in vars(module).items()
    ]
    assert {each["name"] for each in kernels} == {
        name for name, it in members if isinstance(it, KernelInterface)
    } - INLINED
    assert {each["phase"] for each in kernels} == {"warm-up", "ops"}
    for kernel in kernels:
        assert f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["shared"] <= SHARED_BYTES
        assert kernel["stack"] <= (64 if kernel["phase"] == "warm-up" else 1024), "it runs out of registers"
        if kernel["phase"] == "warm-up" and kernel["name"] in ("_attend", "_multiply"):
            assert "mma" in kernel["ptx"], "it does not use the tensor cores"
            assert "cp.async" in kernel["ptx"] and "ld.global.b16" not in kernel["ptx"], "its loads are narrow"
