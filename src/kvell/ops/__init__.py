"""The engine's kernels as functions on NumPy arrays or torch tensors. Each has a plain NumPy `ref_` twin."""

from kvell.ops.attention import ref_token_attention, ref_varlen_attention, token_attention, varlen_attention
from kvell.ops.kv_copy import destindex_copy_kv, ref_destindex_copy_kv
from kvell.ops.moe import fused_moe, moe_topk_softmax, ref_fused_moe, ref_moe_topk_softmax
from kvell.ops.penalty import apply_penalty, ref_apply_penalty
from kvell.ops.recurrent import causal_conv1d, gated_delta_net, ref_causal_conv1d, ref_gated_delta_net
from kvell.ops.rope import glm2_rope, ref_glm2_rope

# The names that these ops have in ixformer.
lightllm_tokenattention = token_attention
lightllm_destindex_copy_kv = destindex_copy_kv
lightllm_apply_penalty = apply_penalty
lightllm_glm2_rope = glm2_rope

__all__ = [
    "apply_penalty",
    "causal_conv1d",
    "destindex_copy_kv",
    "fused_moe",
    "gated_delta_net",
    "glm2_rope",
    "lightllm_apply_penalty",
    "lightllm_destindex_copy_kv",
    "lightllm_glm2_rope",
    "lightllm_tokenattention",
    "moe_topk_softmax",
    "ref_apply_penalty",
    "ref_causal_conv1d",
    "ref_destindex_copy_kv",
    "ref_fused_moe",
    "ref_gated_delta_net",
    "ref_glm2_rope",
    "ref_moe_topk_softmax",
    "ref_token_attention",
    "ref_varlen_attention",
    "token_attention",
    "varlen_attention",
]
