"""Which node holds which prefix in which layer, as told by the nodes' KV events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from kvell.errors import OptionError
from kvell.router.events import Batch, Cleared, Layer, Removed, Skipped, Snapshotted, Stored, decode, layer_of
from kvell.router.hashing import TOKEN_BYTES, Prompt, TokenIds
from kvell.router.holdings import Holdings
from kvell.router.table import BlockTable

NodeId = Hashable

_MOST_CACHES = 256  # of one node, over its ranks and groups; each widens every entry of the table
_NUMBERS = {layer: number for number, layer in enumerate(Layer)}
_WHOLE_PROMPT_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")


class Hit(NamedTuple):
    """The tokens of one leading run that may cross layers. Each counts once, in the best layer that has it."""

    gpu: int = 0
    cpu: int = 0
    ssd: int = 0


class PrefixIndex:
    """Not thread-safe. `block_size` is learned for each node unless it is given.

    `skipped` counts the events that were dropped in whole or in part, by reason.
    """

    def __init__(self, block_size: int | None = None) -> None:
        if block_size is not None and not (isinstance(block_size, int) and block_size > 0):
            raise OptionError(f"block_size must be a whole number above 0, or None, not {block_size!r}.")
        self.skipped = Counter[str]()
        self._block_size = block_size
        self._table = BlockTable()
        self._groups: dict[NodeId, dict[int, dict[int, Holdings]]] = {}  # by node, rank and KV cache group
        self._leads: dict[NodeId, list[Holdings]] = {}  # for each rank, the group that speaks for it

    def __len__(self) -> int:
        """The number of different blocks."""
        return len(self._table)

    def apply(self, node_id: NodeId, payload: bytes) -> None:
        """Takes in one msgpack batch of events. A bad event is skipped and counted, and the rest still apply."""
        self.apply_batch(node_id, decode(payload))

    def apply_batch(self, node_id: NodeId, batch: Batch) -> None:
        ranks = self._groups.setdefault(node_id, {})
        if batch.rank not in ranks and len(ranks) >= _MOST_CACHES:
            self.skipped["too_many_caches"] += len(batch.events)
            return
        groups = ranks.setdefault(batch.rank, {})
        for event in batch.events:
            if isinstance(event, Cleared):
                for group in groups.values():
                    group.clear()
            elif reason := event.reason if isinstance(event, Skipped) else self._apply(ranks, groups, event):
                self.skipped[reason] += 1
        for group in groups.values():
            group.end_batch()
        self._leads[node_id] = [lead for rank in ranks.values() if (lead := _lead(rank)) and lead.block_size]

    def drop(self, node_id: NodeId) -> None:
        """Forgets a node that left or restarted, or whose events were lost."""
        self._leads.pop(node_id, None)
        for groups in self._groups.pop(node_id, {}).values():
            for group in groups.values():
                group.clear()
                self._table.free_slot(group.slot)

    def block_size(self, node_id: NodeId) -> int | None:
        """None until the node has told of a block."""
        leads = self._leads.get(node_id)
        return leads[0].block_size if leads else None

    def get_layer_prefix_hit_rate(
        self,
        node_id: NodeId,
        prompt_ids: TokenIds,
        layer: Layer = Layer.GPU,
        *,
        salt: str | None = None,
        adapter: str | None = None,
    ) -> float:
        """The share of the prompt's full blocks that the node holds in `layer`, from the first on without a break."""
        return self.layer_rates(node_id, Prompt(prompt_ids, salt, adapter))[_NUMBERS[Layer(layer)]]

    def layer_rates(self, node_id: NodeId, prompt: Prompt) -> list[float]:
        """`get_layer_prefix_hit_rate` for every layer, fastest first."""
        rates = [0.0] * len(_NUMBERS)
        for lead in self._leads.get(node_id, ()):
            if lead.block_size and (hashes := prompt.hashes(lead.block_size)):
                for layer, rate in enumerate(rates):
                    rates[layer] = max(
                        rate, lead.resumable(hashes, self._table.run(hashes, lead.slot + layer)) / len(hashes)
                    )
        return rates

    def match(self, prompt: Prompt, node_ids: Iterable[NodeId]) -> dict[NodeId, Hit]:
        """What each node could reuse, if anything. That leaves out the last token, which must be run to predict."""
        owners: dict[int, dict[int, tuple[NodeId, Holdings]]] = {}  # by block size and slot
        for node_id in node_ids:
            for lead in self._leads.get(node_id, ()):
                assert lead.block_size
                owners.setdefault(lead.block_size, {})[lead.slot] = node_id, lead
        hits: dict[NodeId, Hit] = {}
        for size, slots in owners.items():
            hashes = prompt.reusable(size)
            for slot, run in self._table.walk(hashes, sum(1 << slot for slot in slots)).items():
                node_id, lead = slots[slot]
                if (blocks := lead.resumable(hashes, sum(run))) < sum(run):
                    run = self._table.walk(hashes[:blocks], 1 << slot).get(slot, [0, 0, 0])
                hit = Hit(run[0] * size, run[1] * size, run[2] * size)
                if node_id not in hits or sum(hit) > sum(hits[node_id]):
                    hits[node_id] = hit
        return hits

    def _apply(
        self, ranks: dict[int, dict[int, Holdings]], groups: dict[int, Holdings], event: Stored | Removed | Snapshotted
    ) -> str | None:
        if (layer := layer_of(event.medium)) is None:
            return "unknown_medium"
        number = 0 if isinstance(event, Snapshotted) else event.group
        group = _lead(groups) if number is None else groups.get(number)
        if isinstance(event, Removed):
            if group:
                group.remove(event.engine_hashes, _NUMBERS[layer])
            return None
        if group is None:
            if sum(map(len, ranks.values())) >= _MOST_CACHES:
                return "too_many_caches"
            group = groups[number or 0] = Holdings(self._table, self._block_size)
        if isinstance(event, Snapshotted):
            group.note_snapshots(event, _NUMBERS[layer])
            return None
        # Releases that name no kind still show a window, by listing fewer blocks than their tokens cover.
        skips = 0 < len(event.engine_hashes) * event.block_size * TOKEN_BYTES < len(event.tokens)
        group.partial |= event.kind not in _WHOLE_PROMPT_KINDS or (event.kind is None and skips and layer is Layer.GPU)
        return group.store(event, _NUMBERS[layer])


def _lead(groups: dict[int, Holdings]) -> Holdings | None:
    """The first group that keeps whole prompts, or else the first."""
    return groups[min(groups, key=lambda number: (groups[number].partial, number))] if groups else None
