"""Which parts of a grammar llguidance may match as terminals, which are far faster than rules.

Its lexer never goes back: a terminal ends only at a character that no terminal in progress can take. So if one reading
of a text has a boundary between two characters, every other reading needs one there too. Recursion and special tokens
force the first boundaries. Following all readings at once shows which places meet, and boundaries spread along those.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from kvell.effort import checkpoint

_BEYOND_ASCII = 128  # one bit for all of these, since the lexer decides at a byte that many of them share
TOKEN_BITS = 2 << _BEYOND_ASCII
_MOST_STEPS = 500_000  # readings can be exponentially many. Places that have not met by then are taken not to


@dataclass(eq=False, slots=True)
class Node:
    kind: Literal["character", "token", "text", "sequence", "choice", "repetition", "reference"]
    text: str = ""  # a text's characters or a rule's name; otherwise Lark, for the item or for how often it comes
    parts: Sequence[Node] = ()  # a reference has its rule's body
    characters: int = 0  # a bit for each that it may match
    optional: bool = False  # it can match the empty text
    height: int = 0  # within its rule
    parent: Node | None = None
    before: Node | None = None  # its neighbours in a sequence
    after: Node | None = None
    divided: bool = False  # it has a boundary within, so it cannot be part of a terminal
    bounded: bool = False  # a boundary stands between it and its next neighbour or repetition

    def adopt(self, parts: list[Node]) -> Node:
        self.parts, self.height = parts, 1 + max(part.height for part in parts)
        for part, after in zip(parts, [*parts[1:], None], strict=True):
            part.parent = self
            if after and self.kind in ("text", "sequence"):
                part.after, after.before = after, part
        return self

    @property
    def loops(self) -> bool:
        return self.kind == "repetition" and self.text != "?"


Place = tuple[Node, int]  # with the number of the chain of references that led to it
References = dict[Node, list[Node]]  # to each rule's body


def character_bits(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> int:
    bits = 0
    for first, last in ranges:
        bits |= (2 << min(last, _BEYOND_ASCII)) - 1 & -1 << min(first, _BEYOND_ASCII)
    return ~bits & (1 << _BEYOND_ASCII) - 1 | 1 << _BEYOND_ASCII if negated else bits


def divide(root: Node, nodes: list[Node], forced: set[Node]) -> None:
    """Sets `divided` and `bounded`. `forced` are the tokens, and the references that lead to one or into a cycle."""
    references: References = defaultdict(list)
    for node in nodes:
        if node.kind == "reference":
            references[node.parts[0]].append(node)
    _mark_optional(nodes, references)
    meetings = _Readings(references, forced).meetings(root) if forced else {}
    divided, bounded = list(forced), list[Node]()
    while divided or bounded:
        checkpoint()
        if divided and not (node := divided.pop()).divided:
            node.divided = True
            divided += [node.parent] if node.parent else references[node]
            bounded += [node, node.before or node] if node.parent else []
        if bounded and not (node := bounded.pop()).bounded:
            node.bounded = True
            divided += filter(None, [node.parent])
            if node.optional and node.before:  # or what comes before would meet this boundary only at times
                bounded.append(node.before)
            for others in meetings.get(node, ()):
                bounded += others
                others.clear()


def _character(text: str) -> Node:
    checkpoint()
    return Node("character", json.dumps(text), characters=1 << min(ord(text), _BEYOND_ASCII))


def _mark_optional(nodes: list[Node], references: References) -> None:
    needed = {node: len(node.parts) for node in nodes if node.kind == "sequence"}
    waiting = [node for node in nodes if node.optional]
    while waiting:
        checkpoint()
        node = waiting.pop()
        for user in [node.parent] if node.parent else references[node]:
            needed[user] = needed.get(user, 1) - 1
            if not (needed[user] or user.optional):
                user.optional = True
                waiting.append(user)


class _Readings:
    """The grammar as an automaton that allows more: counts are ignored, and a recursive rule returns to any user."""

    def __init__(self, references: References, forced: set[Node]) -> None:
        self._references, self._forced = references, forced
        self._chains: dict[Place, int] = {}
        self._returns: dict[int, Place] = {}
        self._steps = 0

    def meetings(self, root: Node) -> dict[Node, list[list[Node]]]:
        """For each node, the groups of nodes that can all be left on one character of one text."""
        meetings: dict[Node, list[list[Node]]] = defaultdict(list)
        states = [state for _, state in self._by_character((root, place) for place in self._first(root, 0))]
        seen = set(states)
        for state in states:
            if not self._step():
                break
            for left, following in self._by_character(self._next(state)):
                for node in left if len(left) > 1 else ():
                    meetings[node].append(left)
                if following not in seen:
                    seen.add(following)
                    states.append(following)
        return meetings

    def _by_character(self, moves: Iterable[tuple[Node, Place]]) -> Iterator[tuple[list[Node], frozenset[Place]]]:
        """For each class of characters, the nodes that it leaves and the places that it completes."""
        alike: dict[int, list[tuple[Node, Place]]] = defaultdict(list)
        for left, place in moves:
            alike[place[0].characters].append((left, self._completed(*place)))
        classes = [-1]
        for bits in alike:
            if self._step(len(classes) // 8):
                classes = [part for each in classes for part in (each & bits, each & ~bits) if part]
        for each in classes:
            taken = [move for bits, group in alike.items() if bits & each for move in group]
            if not self._step(len(taken) + len(alike) // 8):
                return
            if taken:
                yield list({left for left, _ in taken}), frozenset(place for _, place in taken)

    def _completed(self, node: Node, chain: int) -> Place:
        """The largest part that must end with this one, so that all the words of a list lead to one state."""
        while not node.after and (not node.parent.loops if node.parent else chain) and self._step():
            node, chain = (node.parent, chain) if node.parent else self._returns[chain]
        return node, chain

    def _next(self, state: frozenset[Place]) -> Iterator[tuple[Node, Place]]:
        """The characters that can follow, each with the outermost node that is left on the way to it."""
        waiting, seen = list(state), set[Place]()
        while waiting and self._step():
            node, chain = place = waiting.pop()
            if place in seen:
                continue
            seen.add(place)
            if not node.parent:
                waiting += [self._returns[chain]] if chain else [(user, 0) for user in self._references[node]]
                continue
            following = node if node.parent.loops else node.after
            while following and self._step():
                yield from ((node, first) for first in self._first(following, chain))
                if not (following.optional or node.parent.loops):
                    break
                following = following.after
            else:
                waiting.append((node.parent, chain))

    def _first(self, start: Node, chain: int) -> Iterator[Place]:
        waiting, seen = [(start, chain)], set[Place]()
        while waiting and self._step():
            node, chain = place = waiting.pop()
            if place in seen:
                continue
            seen.add(place)
            if node.kind in ("character", "token"):
                yield place
            elif node.kind == "reference":
                chain = 0 if node in self._forced else self._chains.setdefault(place, len(self._chains) + 1)
                self._returns[chain] = place
            elif node.kind == "text" and node.text and not node.parts and self._step(2 * len(node.text)):
                node.adopt([_character(each) for each in node.text])
            for part in node.parts:
                waiting.append((part, chain))
                if part.after and not part.optional:
                    break

    def _step(self, count: int = 1) -> bool:
        """Whether the work may go on."""
        if self._steps // 256 != (self._steps + count) // 256:
            checkpoint()
        self._steps += count
        return self._steps < _MOST_STEPS
