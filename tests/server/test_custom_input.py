import json
import random

import pytest

from kvell.server.custom_input import CustomInput


def read(pieces):
    reader = CustomInput()
    return "".join(map(reader.push, pieces)) + reader.finish()


def cut(text, rng):
    places = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(12)))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


def test_any_text_comes_back_however_its_arguments_are_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices(['"', "\\", "\n", "u", "d83e", "é", "🦊", "}", " ", "\0"], k=rng.randrange(10)))
        arguments = json.dumps({"input": text}, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert read(cut(arguments, rng)) == text
        assert text.startswith(read([arguments[: rng.randrange(1, len(arguments))]]))


def test_broken_arguments_give_one_valid_text_however_they_are_cut():
    rng = random.Random(1)
    for _ in range(2000):
        pieces = rng.choices(
            ['{"input": "', '"', "\\", "\\ud83e", "\\udd8a", "\\u", "q", "}", "\n"], k=rng.randrange(9)
        )
        arguments = "".join(pieces)
        assert read(cut(arguments, rng)).encode() == read([arguments]).encode()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"patch": "a"}', "a"), ('{"x": 1, "input": "a"}', "a"), ('"a"', "a"), ("{}", ""), ('{"x": 1}', '{"x": 1}')],
)
def test_the_text_is_found_in_what_an_unguided_model_writes(arguments, text):
    assert read([arguments]) == text
