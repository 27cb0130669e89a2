"""The memory that a program's weights take in the CPU back end, from their shapes. The formats are csrc/formats.h's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kvell.program.blocks import Attention, Block, LayerEmbedding, Linear, Program, Recurrence, ShortConvolution, Weight

QUANT_BITS = {"int8": 8, "int4": 4, "none": 16}
_BLOCK, _SCALE_BYTES = 64, 2  # so many inputs share a scale, and both sides of a matrix are padded to as many


def tables(program: Program) -> list[Weight]:
    """What is looked up by token, and so kept as it is stored."""
    further = {id(leaf.table): leaf.table for leaf in program.leaves if isinstance(leaf, LayerEmbedding)}
    return [program.embedding, *further.values()]


def packed_matrices(program: Program, quant: str) -> Iterator[tuple[int, float]]:
    """The bytes of each, and the share of tokens that read it. A tied head is a second copy of the embedding."""
    yield _packed_bytes(program.head, program.vocab_size, quant), 1.0
    for leaf in program.leaves:
        for linear, outputs, share in _fused(leaf):
            yield _packed_bytes(linear, outputs, quant), share


def resident_bytes(program: Program, quant: str) -> int:
    """Without norms and biases, which are far below a hundredth."""
    kept = sum(table.shape[0] * table.shape[1] * table.itemsize for table in tables(program))
    return kept + sum(size for size, _ in packed_matrices(program, quant))


def _fused(block: Block) -> Iterator[tuple[Linear, int, float]]:
    groups: list[Sequence[Linear]]
    if isinstance(block, Attention):
        groups = [[part for part in (block.query, block.key, block.value, block.gate) if part], [block.output]]
    elif isinstance(block, Recurrence | ShortConvolution):
        groups = [[*block.inputs, block.gate], [block.output], block.rates if isinstance(block, Recurrence) else ()]
    else:
        return ((linear, linear.weight.shape[0], share) for linear, share in block.matrices())
    return ((group[0], sum(part.weight.shape[0] for part in group), 1.0) for group in groups if group)


def _packed_bytes(linear: Linear, outputs: int, quant: str) -> int:
    bits = max(QUANT_BITS[quant], linear.least_bits)
    block_bytes = _BLOCK * bits // 8 + _SCALE_BYTES if bits <= 8 else _BLOCK * linear.weight.itemsize
    return -(-outputs // _BLOCK) * _BLOCK * -(-linear.weight.shape[1] // _BLOCK) * block_bytes
