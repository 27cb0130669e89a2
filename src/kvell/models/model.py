"""A model folder, read and checked."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from kvell.backends.program import Program
from kvell.models.architecture import read_config
from kvell.models.checkpoint import Checkpoint
from kvell.models.decoder import build_program
from kvell.models.families import read_architecture
from kvell.models.generation import read_eos_token_ids, read_generation_config, read_sampling_defaults
from kvell.models.layout import refuse_adapter
from kvell.models.settings import unreadable


@dataclass(frozen=True)
class Model:
    folder: Path
    program: Program
    context_length: int
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, float]  # by SamplingParams field; only those that the model sets. top_k is an int
    max_new_tokens: int | None


def load_model(folder: str | Path) -> Model:
    """Reads configs, headers and small vectors. Matrices stay on disk until a back end reads them."""
    folder = Path(folder)
    try:
        refuse_adapter(folder)
        config = read_config(folder)
        architecture = read_architecture(config)
        generation = read_generation_config(folder)
        program = build_program(architecture, Checkpoint(folder))
    except OSError as error:
        raise unreadable(Path(error.filename or folder), error) from error
    return Model(
        folder=folder,
        program=program,
        context_length=architecture.context_length,
        eos_token_ids=read_eos_token_ids(generation, config, architecture.vocab_size),
        sampling_defaults=read_sampling_defaults(generation),
        max_new_tokens=generation.count("max_new_tokens") if "max_new_tokens" in generation else None,
    )
