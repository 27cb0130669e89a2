"""The one decoder: an architecture and a checkpoint become the program that every back end replays."""

from __future__ import annotations

from kvell.backends.program import Attention, GatedMlp, Linear, Norm, Program, Weight
from kvell.errors import ModelError
from kvell.models.architecture import Architecture
from kvell.models.checkpoint import Checkpoint
from kvell.models.settings import brief

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


def build_program(architecture: Architecture, checkpoint: Checkpoint) -> Program:
    parts = _Parts(architecture, checkpoint)
    embedding, head = parts.embedding_and_head()
    blocks: list[Attention | GatedMlp] = []
    for layer in range(architecture.layers):
        blocks += [parts.attention(f"model.layers.{layer}"), parts.mlp(f"model.layers.{layer}")]
    program = Program(
        embedding=embedding,
        blocks=tuple(blocks),
        norm=parts.norm("model.norm"),
        head=Linear(head),
        heads=architecture.heads,
        kv_heads=architecture.kv_heads,
        head_dim=architecture.head_dim,
        attention_scale=architecture.attention_scale,
        rope=architecture.rope,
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
        if tied and len(stored) == 1:  # savers differ in which name they keep
            shared = self._checkpoint.take(stored[0], *shape)
            return shared, shared
        embedding, head = self._checkpoint.take(_EMBEDDING, *shape), self._checkpoint.take(_HEAD, *shape)
        # Fine-tuning can untie the head and leave the config saying otherwise. As in transformers, the weights win.
        return embedding, embedding if tied and head.equals(embedding) else head

    def attention(self, layer: str) -> Attention:
        sizes = self._architecture
        query_size, kv_size = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        return Attention(
            norm=self.norm(f"{layer}.input_layernorm"),
            query=self.linear(f"{layer}.self_attn.q_proj", query_size, sizes.hidden_size, sizes.qkv_bias),
            key=self.linear(f"{layer}.self_attn.k_proj", kv_size, sizes.hidden_size, sizes.qkv_bias),
            value=self.linear(f"{layer}.self_attn.v_proj", kv_size, sizes.hidden_size, sizes.qkv_bias),
            output=self.linear(f"{layer}.self_attn.o_proj", sizes.hidden_size, query_size, sizes.output_bias),
        )

    def mlp(self, layer: str) -> GatedMlp:
        sizes = self._architecture
        return GatedMlp(
            norm=self.norm(f"{layer}.post_attention_layernorm"),
            gate=self.linear(f"{layer}.mlp.gate_proj", sizes.mlp_size, sizes.hidden_size, sizes.mlp_bias),
            up=self.linear(f"{layer}.mlp.up_proj", sizes.mlp_size, sizes.hidden_size, sizes.mlp_bias),
            down=self.linear(f"{layer}.mlp.down_proj", sizes.hidden_size, sizes.mlp_size, sizes.mlp_bias),
        )

    def norm(self, name: str) -> Norm:
        weight = self._checkpoint.vector(f"{name}.weight", self._architecture.hidden_size)
        return Norm(weight, self._architecture.norm_eps)

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool) -> Linear:
        weight = self._checkpoint.take(f"{name}.weight", outputs, inputs)
        return Linear(weight, self._checkpoint.vector(f"{name}.bias", outputs) if has_bias else None)
