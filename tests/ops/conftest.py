import pytest

from kvell import _native


@pytest.fixture(params=_native.instruction_sets())
def instruction_set(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs the test once on each build of the kernels that this machine can run."""
    monkeypatch.setattr(_native, "instruction_sets", lambda: [request.param])
