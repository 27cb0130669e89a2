"""The one decoder: an architecture and a checkpoint become the program that every back end replays."""

from __future__ import annotations

from kvell.backends.program import Attention, Block, Experts, GatedMlp, Linear, Norm, Program, Weight
from kvell.errors import ModelError
from kvell.models.architecture import Architecture, Mixture
from kvell.models.checkpoint import Checkpoint
from kvell.models.settings import brief

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
# Families, and versions of transformers, differ in these names.
_ROUTERS = ("mlp.gate", "block_sparse_moe.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router")
_STACKED_EXPERTS = (("input_linear.weight", "output_linear.weight"), ("experts.gate_up_proj", "experts.down_proj"))


def build_program(architecture: Architecture, checkpoint: Checkpoint) -> Program:
    parts = _Parts(architecture, checkpoint)
    embedding, head = parts.embedding_and_head()
    blocks: list[Block] = []
    for layer in range(architecture.layers):
        name, mixture = f"model.layers.{layer}", architecture.mixture
        blocks.append(parts.attention(name, architecture.windows[layer]))
        blocks.append(parts.experts(name, mixture) if mixture and layer in mixture.layers else parts.mlp(name))
    program = Program(
        embedding=embedding,
        blocks=tuple(blocks),
        norm=parts.norm("model.norm"),
        head=Linear(head, gain=architecture.logit_gain),
        heads=architecture.heads,
        kv_heads=architecture.kv_heads,
        head_dim=architecture.head_dim,
        attention_scale=architecture.attention_scale,
        rope=architecture.rope,
        embedding_gain=architecture.embedding_gain,
    )
    _refuse_unused_weights(checkpoint)
    return program


def _refuse_unused_weights(checkpoint: Checkpoint) -> None:
    """A weight left over means that the model computes something that we would leave out.

    Harmless are extra heads beside the decoder, and the RoPE tables that old checkpoints store.
    """
    for name in checkpoint.untaken():
        if name.startswith(("model.", "lm_head.")) and ".rotary_emb." not in name:
            raise ModelError(
                f"{checkpoint.folder}: the weights hold {brief(name)}, which config.json has no use for; "
                "use matching config and weights"
            )


class _Parts:
    """Finds each op's weights under transformers' names, in the shapes that the architecture implies."""

    def __init__(self, architecture: Architecture, checkpoint: Checkpoint) -> None:
        self._architecture = architecture
        self._checkpoint = checkpoint

    def embedding_and_head(self) -> tuple[Weight, Weight]:
        shape = self._architecture.vocab_size, self._architecture.hidden_size
        tied = self._architecture.tied_head
        stored = [name for name in (_EMBEDDING, _HEAD) if name in self._checkpoint]
        self._explain_stale_config(stored)
        if tied and len(stored) == 1:  # savers differ in which name they keep
            shared = self._checkpoint.take(stored[0], *shape)
            return shared, shared
        embedding, head = self._checkpoint.take(_EMBEDDING, *shape), self._checkpoint.take(_HEAD, *shape)
        # Fine-tuning can untie the head and leave the config saying otherwise. As in transformers, the weights win.
        return embedding, embedding if tied and head.equals(embedding) else head

    def _explain_stale_config(self, stored: list[str]) -> None:
        sizes, folder = self._architecture, self._checkpoint.folder
        match [*{self._checkpoint.shape(name) for name in stored}]:
            case [(rows, sizes.hidden_size)] if rows != sizes.vocab_size:
                raise ModelError(
                    f"{folder}: the weights have {rows} tokens but config.json says {sizes.vocab_size}; "
                    f"if tokens were added or removed, set its vocab_size to {rows}"
                )
        if stored == [_EMBEDDING] and not sizes.tied_head:
            raise ModelError(
                f"{folder}: the weights lack {_HEAD}; "
                "if the head is the embedding, set tie_word_embeddings to true in config.json"
            )

    def attention(self, layer: str, window: int) -> Attention:
        sizes = self._architecture
        query_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        return Attention(
            norm=self.norm(f"{layer}.input_layernorm"),
            query=self.linear(f"{layer}.self_attn.q_proj", query_size, sizes.hidden_size, sizes.qkv_bias),
            key=self.linear(f"{layer}.self_attn.k_proj", kv_size, sizes.hidden_size, sizes.qkv_bias),
            value=self.linear(f"{layer}.self_attn.v_proj", kv_size, sizes.hidden_size, sizes.qkv_bias),
            output=self.result(f"{layer}.self_attn.o_proj", query_size, sizes.output_bias),
            window=window,
            query_norm=self.norm(f"{layer}.self_attn.q_norm", sizes.head_dim) if sizes.head_norms else None,
            key_norm=self.norm(f"{layer}.self_attn.k_norm", sizes.head_dim) if sizes.head_norms else None,
            after=self.norm(f"{layer}.post_self_attn_layernorm") if sizes.norms_after else None,
        )

    def mlp(self, layer: str) -> GatedMlp:
        sizes = self._architecture
        if sizes.fused_gate_up:
            fused = self._checkpoint.take(f"{layer}.mlp.gate_up_proj.weight", 2 * sizes.mlp_size, sizes.hidden_size)
            gate, up = map(Linear, fused.cut(2))
        else:
            gate = self.linear(f"{layer}.mlp.gate_proj", sizes.mlp_size, sizes.hidden_size, sizes.mlp_bias)
            up = self.linear(f"{layer}.mlp.up_proj", sizes.mlp_size, sizes.hidden_size, sizes.mlp_bias)
        return GatedMlp(
            norm=self.norm(f"{layer}.post_attention_layernorm"),
            gate=gate,
            up=up,
            down=self.result(f"{layer}.mlp.down_proj", sizes.mlp_size, sizes.mlp_bias),
            after=self.norm(f"{layer}.post_mlp_layernorm") if sizes.norms_after else None,
        )

    def experts(self, layer: str, mixture: Mixture) -> Experts:
        checkpoint, sizes = self._checkpoint, self._architecture
        count, inner, hidden = mixture.experts, mixture.mlp_size, sizes.hidden_size
        router = next((name for name in _ROUTERS if f"{layer}.{name}.weight" in checkpoint), _ROUTERS[0])
        block = f"{layer}.{router.split('.')[0]}"
        if stacked := next((names for names in _STACKED_EXPERTS if f"{block}.{names[0]}" in checkpoint), None):
            halves = checkpoint.take(f"{block}.{stacked[0]}", count, 2 * inner, hidden).cut(2 * count)
            gates, ups = halves[::2], halves[1::2]
            downs = checkpoint.take(f"{block}.{stacked[1]}", count, hidden, inner).cut(count)
        else:
            names = (
                ("w1", "w3", "w2")
                if f"{block}.experts.0.w1.weight" in checkpoint
                else ("gate_proj", "up_proj", "down_proj")
            )
            gates, ups, downs = (
                [checkpoint.take(f"{block}.experts.{expert}.{name}.weight", *shape) for expert in range(count)]
                for name, shape in zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True)
            )
        return Experts(
            norm=self.norm(f"{layer}.post_attention_layernorm"),
            router=self.linear(f"{layer}.{router}", count, hidden, has_bias=False),
            gates=tuple(map(Linear, gates)),
            ups=tuple(map(Linear, ups)),
            downs=tuple(Linear(down, gain=sizes.residual_gain) for down in downs),
            chosen=mixture.chosen,
            renormalize=mixture.renormalize,
        )

    def norm(self, name: str, size: int | None = None) -> Norm:
        weight = self._checkpoint.vector(f"{name}.weight", size or self._architecture.hidden_size)
        return Norm(weight, self._architecture.norm_eps)

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool, gain: float = 1.0) -> Linear:
        weight = self._checkpoint.take(f"{name}.weight", outputs, inputs)
        return Linear(weight, self._checkpoint.vector(f"{name}.bias", outputs) * gain if has_bias else None, gain)

    def result(self, name: str, inputs: int, has_bias: bool) -> Linear:
        """A block's last matrix, whose output joins the residual stream."""
        return self.linear(name, self._architecture.hidden_size, inputs, has_bias, self._architecture.residual_gain)
