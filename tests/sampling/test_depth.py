import json

import pytest

from benchmarks.hostile import chained_refs, chained_rules
from kvell.sampling.depth import MAX_DEPTH, check_grammar, check_schema
from kvell.sampling.gbnf import as_lark

SHAPES = {
    "schema": lambda length: check_schema(chained_refs(length)),
    "lark": lambda length: check_grammar(chained_rules(length)),
    "last rule first": lambda length: check_grammar("\n".join(reversed(chained_rules(length).splitlines()))),
    "terminals": lambda length: check_grammar(as_lark(chained_rules(length - 1, "root", "::="))),
    "schema in lark": lambda length: check_grammar(f"start: %json {json.dumps(chained_refs(length))}"),
    "lark in lark": lambda length: check_grammar(f"start: r5\nr5: %lark {{\n{chained_rules(length - 2)}\n}}"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_limit_is_where_it_is_said_to_be(shape):
    SHAPES[shape](MAX_DEPTH)
    with pytest.raises(ValueError, match=f"more than {MAX_DEPTH} times"):
        SHAPES[shape](MAX_DEPTH + 1)


def test_width_cycles_and_quoted_names_are_no_depth():
    names = [f"r{n}" for n in range(2 * MAX_DEPTH)]
    check_grammar(
        "\n".join([f"start: {' | '.join(names)}", *(f'r{n}: start "r{n + 1}" /r{n + 1}/' for n in range(999))])
    )
    check_schema({"anyOf": [{"$ref": f"#/$defs/{n}"} for n in names], "$defs": {n: {"$ref": "#"} for n in names}})
    check_schema({"anyOf": [{"$ref": target} for target in ("#/anyOf/9", "#/x/y", "http://elsewhere", "#a", 5)]})
