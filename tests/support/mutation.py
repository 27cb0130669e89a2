"""Seeded damage to valid messages, for the parsers' property tests."""

ODD_NUMBERS = (0, 1, -1, 2, 255, 2**16, 2**31, 2**32, 2**63 - 1, -(2**63), 2**64 - 1)
ODD_VALUES = (
    *ODD_NUMBERS,
    None,
    True,
    1.5,
    "",
    "GPU",
    "\0",
    b"",
    b"\xff" * 9,
    [],
    [[]],
    [None],
    [[1, 2]],
    {},
    {"a": 1},
)
ODD_BYTES = (b"\0", b"\xff", b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xdd\x7f\xff\xff\xff", b"\x91" * 3000, b"[" * 3000)


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(data) + 1)
        piece = rng.choice([rng.randbytes(1), rng.choice(ODD_BYTES), data[rng.randrange(len(data) + 1) :][:8], b""])
        data[start : start + rng.choice([0, 1, len(piece), len(piece)])] = piece
    return bytes(data)


def damage_value(rng, value):
    """A copy in which one part is replaced, dropped or repeated."""
    if not (value and isinstance(value, list | dict)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy, place = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (action := rng.random()) < 0.1:
        del copy[place]
    elif action < 0.2 and isinstance(copy, list):
        copy.insert(place, copy[place])
    else:
        copy[place] = damage_value(rng, copy[place])
    return copy
