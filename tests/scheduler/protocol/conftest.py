import pytest

from tests.scheduler.protocol.runner import Runner, settings


@pytest.fixture(params=["at once", "late", "background"])
def mode(request):
    return request.param


@pytest.fixture
def start():
    """Makes runners, and stops their schedulers afterwards."""
    runners = []

    def make(mode="at once", **changes):
        runners.append(Runner(settings(**changes), mode))
        runners[-1].scheduler.run()
        return runners[-1]

    yield make
    for runner in runners:
        runner.scheduler.stop()
