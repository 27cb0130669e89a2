"""What pyproject.toml requires. As a script it prints a requirements file: `lowest`, or the names of extras."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PYPROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
BUILD, RUN = PYPROJECT["build-system"]["requires"], PYPROJECT["project"]["dependencies"]
EXTRAS = PYPROJECT["project"]["optional-dependencies"]


def at_its_minimum(line):
    requirement = Requirement(line)
    minimum = next((bound.version for bound in requirement.specifier if bound.operator == ">="), None)
    if minimum is None:
        raise ValueError(f"{line} declares no minimum version; give it one with >=")
    requirement.specifier &= f"=={minimum}"
    return str(requirement)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(*(map(at_its_minimum, BUILD + RUN) if name == "lowest" else EXTRAS[name]), sep="\n")
