"""pyproject.toml against the source. `make test-lowest` tries its minimum versions."""

import ast
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.requirements import BUILD, EXTRAS, RUN, at_its_minimum

PACKAGE_OF = {"zmq": "pyzmq", "pydantic_core": "pydantic"}
LOADED_BY_UVICORN = {"httptools"}


def imported():
    modules = set()
    for path in (Path(__file__).parents[1] / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                modules.add(node.module.partition(".")[0])
    return {PACKAGE_OF.get(module, module) for module in modules - sys.stdlib_module_names - {"kvell"}}


def test_what_is_imported_is_what_is_declared():
    declared = {Requirement(line).name.replace("-", "_") for line in RUN + EXTRAS["gpu"] + EXTRAS["ray"]}
    assert imported() | LOADED_BY_UVICORN == declared | LOADED_BY_UVICORN


@pytest.mark.parametrize("line", BUILD + RUN)
def test_each_requirement_can_be_held_to_its_minimum(line):
    versions = Requirement(at_its_minimum(line)).specifier
    (minimum,) = (bound.version for bound in Requirement(line).specifier if bound.operator == ">=")
    assert minimum in versions and f"{minimum}.1" not in versions
