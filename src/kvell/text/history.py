"""Rewritings of a conversation for templates that cannot express it. None loses a text or changes what it is given."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import count, groupby, takewhile

from kvell.text.calls import CallFormat, arguments_text
from kvell.text.messages import Message

_RESULT = "<tool_response>\n%s\n</tool_response>"


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def with_instruction(conversation: list[Message], text: str) -> list[Message]:
    first, *rest = conversation
    if is_system(first):
        return [{**first, "content": _joined([first["content"], text])}, *rest]
    return [{"role": "system", "content": text}, *conversation]


def system_in_user_turns(conversation: list[Message], *, keep_first: bool, keep_later: bool) -> list[Message]:
    """Moves system text into the next user turn."""
    result: list[Message] = []
    moved: list[str] = []
    for message in conversation:
        if is_system(message) and not (keep_later if result else keep_first) and "tools" not in message:
            moved.append(message["content"])
        elif moved and message["role"] == "user":
            result.append({**message, "content": "\n\n".join([*moved, message["content"]])})
            moved = []
        else:
            result.append(message)
    if moved and result and result[-1]["role"] == "user":
        result[-1] = {**result[-1], "content": "\n\n".join([result[-1]["content"], *moved])}
    elif moved:
        result.append(_user("\n\n".join(moved)))
    return result


def calls_as_text(message: Message, form: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = form.write([call["function"] for call in message["tool_calls"]])
    text = (form.text_before if form.framed else "%s\n") % message["content"] if message["content"] else ""
    return {**_without_calls(message), "content": text + calls}


def results_as_user_turns(conversation: Iterable[Message]) -> Iterator[Message]:
    """Results and the user turns beside them become one turn, because many templates want roles to alternate."""
    for from_user, group in groupby(conversation, key=lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if from_user and any(message["role"] == "tool" for message in run):
            yield _user("\n".join(map(_text, run)))
        else:
            yield from run


def for_glm(message: Message) -> Iterator[Message]:
    """A call is a turn whose `metadata` is the tool's name, and a result is an observation."""
    calls = message.get("tool_calls", ())
    if message["content"] or not calls:
        yield {**_without_calls(message), "role": "observation" if message["role"] == "tool" else message["role"]}
    for function in (call["function"] for call in calls):
        yield {"role": "assistant", "metadata": function.get("name"), "content": arguments_text(function)}


def with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(given: object) -> str:
        text = str(given)
        return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else sha256(ascii(text).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        message = {**message, "tool_calls": [{**call, "id": short(call.get("id"))} for call in message["tool_calls"]]}
    return {**message, "tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def with_numbered_ids(conversation: list[Message], prefix: str) -> list[Message]:
    """Kimi reads a call's name from its id. Results are put in their calls' order, by which one template pairs them."""
    result: list[Message] = []
    known: dict[str, list[tuple[int, str]]] = {}  # by the client's id, which need not be unique
    numbers = count()
    for are_results, group in groupby(conversation, key=lambda message: message["role"] == "tool"):
        ranked = []
        for message in group:
            rank, calls = -1, []
            if are_results and (waiting := known.get(str(message.get("tool_call_id")))):
                rank, ours = waiting.pop()
                message = {**message, "tool_call_id": ours}
            for call in message.get("tool_calls", ()):
                ours = f"{prefix}{call['function'].get('name')}:{(number := next(numbers))}"
                calls.append((str(call.get("id")), number, {**call, "id": ours}))
            for theirs, number, call in reversed(calls):
                known.setdefault(theirs, []).append((number, call["id"]))
            ranked.append((rank, {**message, "tool_calls": [call for *_, call in calls]} if calls else message))
        result += (message for _, message in sorted(ranked, key=lambda pair: pair[0]))
    return result


def one_call_a_turn(conversation: list[Message]) -> list[Message]:
    """Turns parallel calls into a turn each, which stands just before its result."""
    result: list[Message] = []
    waiting: dict[str, Message] = {}
    for message in conversation:
        if message["role"] != "tool":
            result += waiting.values()
            waiting = {}
        elif turn := waiting.pop(str(message.get("tool_call_id")), None):
            result.append(turn)
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            result.append(message)
            continue
        for number, call in enumerate(calls):
            key = f"{number} {call.get('id')}" if str(call.get("id")) in waiting else str(call.get("id"))
            waiting[key] = {**({"role": message["role"], "content": ""} if number else message), "tool_calls": [call]}
    return [*result, *waiting.values()]


def in_order(conversation: list[Message], form: CallFormat, *, keep_system: bool, open_ended: bool) -> list[Message]:
    """The order that the strictest templates want: one system message, then users and assistants by turns.

    A user begins. Results follow every turn of calls and stand nowhere else, and only an assistant follows them.
    """
    system = list(takewhile(is_system, conversation)) if keep_system else []
    if len(system) == len(conversation):
        system = []
    runs: list[list[Message]] = []
    answerable = False  # the last run is of calls or of results
    for number, message in enumerate(conversation[len(system) :], len(system) + 1):
        if message["role"] == "assistant":
            if not (message["content"] or "tool_calls" in message or (open_ended and number == len(conversation))):
                continue
        elif message["role"] != "tool" or not answerable or "tool_calls" in message:
            message = _user(_text(calls_as_text(message, form)))
        role, before = message["role"], runs[-1][0]["role"] if runs else None
        if role == before != "tool" or (role, before) == ("user", "tool"):
            runs[-1].append(message)
        else:
            runs.append([message])
            answerable = role == "tool"
        answerable = answerable or "tool_calls" in message
    if not runs or runs[0][0]["role"] != "user":
        runs.insert(0, [_user("")])
    turns = [_merged(run) for run in runs]
    answered = [turn["role"] == "tool" for turn in turns[1:]] + [False]
    turns = [turn if results else calls_as_text(turn, form) for turn, results in zip(turns, answered, strict=True)]
    return [_merged(system), *turns] if system else turns


def as_transcript(conversation: list[Message], form: CallFormat, *, open_ended: bool) -> list[Message]:
    """One user turn, which is all that every template takes, and the answer that is to be continued."""
    turns = [calls_as_text(message, form) for message in conversation]
    last = [turns.pop()] if open_ended and turns[-1]["role"] == "assistant" else []
    return [_user("\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)), *last]


def _merged(run: list[Message]) -> Message:
    merged = {**run[0], "content": _joined(message["content"] for message in run)}
    if thoughts := _joined(str(message.get("reasoning_content", "")) for message in run):
        merged["reasoning_content"] = thoughts
    if calls := [_well_formed(call) for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged


def _well_formed(call: Message) -> Message:
    """Templates walk through the arguments, which a call that was cut short has only as text."""
    name, arguments = call["function"].get("name") or "", call["function"]["arguments"]
    function = {"name": str(name), "arguments": arguments if isinstance(arguments, dict) else {"arguments": arguments}}
    return {**call, "type": "function", "function": function}


def _user(text: str) -> Message:
    return {"role": "user", "content": text}


def _text(message: Message) -> str:
    text: str = message["content"]
    return _RESULT % text if message["role"] == "tool" else text


def _without_calls(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "tool_calls"}


def _joined(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))
