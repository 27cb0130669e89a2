"""Random conversations in any order, and the words that must reach their prompt."""

import itertools
import json

ROLES = ["user"] * 4 + ["assistant"] * 3 + ["calls"] * 3 + ["tool"] * 4 + ["system"] * 2 + ["developer", "function"]


def random_history(rng):
    """Messages, the other arguments of `render`, and the words."""
    words, numbers, ids = [], itertools.count(), ["unknown"]

    def word():
        words.append(f"w{next(numbers)}w")
        return words[-1]

    def arguments():
        whole, cut, listed, empty = '{"a": "%s"}', '{"a": "%s', '["%s"]', ""
        shape = rng.choice([whole, whole, whole, cut, listed, empty])
        return shape and shape % word()

    def call():
        ids.append(rng.choice([f"call_{len(ids)}"] * 5 + ids[-1:]))
        return {"id": ids[-1], "type": "function", "function": {"name": word(), "arguments": arguments()}}

    def message(role):
        content = word() if rng.random() < (0.5 if role == "calls" else 0.85) else rng.choice(["", " ", None])
        if role == "calls":
            return {"role": "assistant", "content": content, "tool_calls": [call() for _ in range(rng.randint(1, 3))]}
        return {"role": role, "content": content} | ({"tool_call_id": rng.choice(ids[-3:])} if role == "tool" else {})

    roles = rng.choices(ROLES, k=rng.randint(1, 8))
    if rng.random() < 0.5:  # mostly in order, so that one fault stands alone
        roles = ["system", "user", "calls", "tool", "assistant", "user", "calls", "tool"][rng.randrange(2) :]
        roles.insert(rng.randrange(8), rng.choice(ROLES))
        roles = roles[: rng.randint(1, 9)]
    messages, options = [message(role) for role in roles], {}
    if rng.random() < 0.7:
        parameters = json.loads(rng.choice(["{}", '{"type": "object", "properties": {"a": {"type": "string"}}}']))
        described = {"description": "Does it."} if rng.random() < 0.7 else {}
        options["tools"] = [{"type": "function", "function": {"name": word(), **described, "parameters": parameters}}]
    if roles[-1] == "assistant" and rng.random() < 0.7:
        options["continue_final_message"] = True
    return messages, options, words
