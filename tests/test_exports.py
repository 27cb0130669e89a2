"""The packages whose public names are imported on first use."""

import pytest

import kvell
import kvell.scheduler


@pytest.mark.parametrize("package", [kvell, kvell.scheduler], ids=lambda package: package.__name__)
def test_help_and_completion_find_every_public_name(package):
    assert set(package.__all__) <= set(dir(package))
    assert all(hasattr(package, name) for name in package.__all__)
    assert not hasattr(package, "absent")
