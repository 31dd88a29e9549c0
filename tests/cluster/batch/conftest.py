import pytest

from tests.cluster.batch.fakes import Batch, Gateway


@pytest.fixture
def gateway():
    with Gateway() as server:
        yield server
        server.shutdown()


@pytest.fixture
def batch(tmp_path, gateway):
    return Batch(tmp_path, gateway)
