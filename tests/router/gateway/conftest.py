import logging

import pytest

from tests.router.gateway.harness import serving
from workers.engine.vocabulary import Vocabulary


@pytest.fixture(scope="session")
def vocabulary(model_path):
    return Vocabulary(model_path)


@pytest.fixture(scope="module")
def _shared_gateway(vocabulary):
    with serving(vocabulary) as gateway:
        yield gateway


@pytest.fixture
def gateway(_shared_gateway, caplog):
    _shared_gateway.backend.reset()
    yield _shared_gateway
    assert not _shared_gateway.backend.live
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
