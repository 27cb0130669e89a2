"""Recurrent states, called as the engine calls them: drafts, snapshots and batch mates change nothing."""

import numpy as np
import pytest

from kvell import _native
from kvell.backends.cpu import CpuBackend
from kvell.backends.pytorch.backend import TorchBackend
from kvell.backends.pytorch.device import Device
from kvell.models import load_model
from kvell.program.step import RECENT_ROWS, Carry, Sampling, Work
from tests.backends.test_cpu import PAGES, TOKENS, carry_in
from tests.models.test_families import write

KINDS = ["qwen3_5", "nemotron_h", "lfm2"]


class Wanderer:
    """A sequence whose steps end in wrong drafts, leave the state behind, and move it from one place to the other."""

    def __init__(self, layout, number, tokens):
        count, recent = layout.state
        own = np.arange(8 + 2 * count + recent, dtype=np.int32)
        self.size = len(own)
        self.table, *self.places, self.recent = np.split(own + number * self.size, [8, 8 + count, 8 + 2 * count])
        self.tokens, self.start, self.settled, self.random = tokens, 0, 0, np.random.default_rng(number)

    def next_work(self):
        """Also how many of its rows are right."""
        start, right, wrong = (
            self.start,
            int(self.random.choice([1, 1, 2, 9, 40])),
            int(self.random.choice([0, 0, 1, 6])),
        )
        tokens, end = self.tokens.copy(), start + right + wrong
        tokens[start + right : end] += 1
        firm = int(
            self.random.choice(
                [start + right, self.random.integers(max(self.settled, end - RECENT_ROWS), start + right + 1)]
            )
        )
        source = self.places[0]
        self.random.shuffle(self.places)
        carry = Carry(np.concatenate([source, self.places[0], self.recent]), self.settled, firm)
        self.start, self.settled = start + right, firm
        return Work(tokens, self.table, start, end - start, end - start, Sampling(0), carry=carry), right


def wandering_logits(backend, length, sequences=3):
    """[sequences, length, vocabulary], in a pool of NaN."""
    all_of_them = [Wanderer(backend.layout, number, TOKENS[number:]) for number in range(sequences)]
    pool, found = backend.reserve_pages(sequences * all_of_them[0].size), {each: [] for each in all_of_them}
    for page in range(len(pool)):
        pool[page] = np.full(backend.layout.page_bytes, 0xFF, np.uint8)
    while going := [each for each in all_of_them if each.start < length]:
        works, rights = zip(*(each.next_work() for each in going), strict=True)
        logits = np.empty((sum(work.length for work in works), backend.vocab_size), np.float32)
        backend.step(works, pool, logits)
        for each, right, rows in zip(
            going, rights, np.split(logits, np.cumsum([work.length for work in works])), strict=False
        ):
            found[each].append(rows[:right])
    return np.stack([np.concatenate(rows)[:length] for rows in found.values()])


def straight_logits(backend, length, sequences=3):
    logits, pool = (
        np.empty((sequences, length, backend.vocab_size), np.float32),
        backend.reserve_pages(32 + sum(backend.layout.state)),
    )
    for number, rows in enumerate(logits):
        carry = carry_in(32, backend.layout, 0, length)
        backend.step([Work(TOKENS[number:], PAGES, 0, length, length, Sampling(0), carry=carry)], pool, rows)
    return logits


@pytest.mark.parametrize("quant", ["int8", "int4", "none"])
@pytest.mark.parametrize("name", KINDS)
def test_no_bit_changes(name, quant, tmp_path, tiny_model):
    program = load_model(write(name, tmp_path, tiny_model)).program
    for isa in _native.instruction_sets():
        backend = CpuBackend(program, quant, 3, isa)
        np.testing.assert_array_equal(wandering_logits(backend, 200), straight_logits(backend, 200))


@pytest.mark.parametrize("name", ["qwen3_5", "granitemoehybrid, dense", "lfm2"])
def test_pytorch_agrees(name, tmp_path, tiny_model):
    program = load_model(write(name, tmp_path, tiny_model)).program
    wanted = straight_logits(CpuBackend(program, "none", 1), 200)
    np.testing.assert_allclose(wandering_logits(TorchBackend(program, Device(1)), 200), wanted, atol=0.02)


@pytest.mark.parametrize("device", ["cpu", "torch-cpu"])
def test_a_wrong_carry_is_refused(device, tmp_path, tiny_model):
    program = load_model(write("qwen3_5", tmp_path, tiny_model)).program
    backend = CpuBackend(program, "none", 1) if device == "cpu" else TorchBackend(program, Device(1))
    pool, good = backend.reserve_pages(32 + sum(backend.layout.state)), carry_in(32, backend.layout, 50, 90)
    without_recent = good.pages[: 2 * backend.layout.state.pages]
    changes = [{"settled": each} for each in (-1, 17, 51)] + [{"firm": each} for each in (49, 57, 91)]
    changes += [{"pages": good.pages[:1]}, {"pages": good.pages + len(pool)}, {"pages": without_recent, "firm": 89}]
    for carry in (None, *(good._replace(**change) for change in changes)):
        with pytest.raises(ValueError, match="a span"):
            backend.step([Work(TOKENS, PAGES, 50, 40, 1, Sampling(0), carry=carry)], pool)
