from pathlib import Path

import pytest
import yaml

from tests.kubernetes.chart import render


@pytest.fixture(scope="module")
def everything():
    return yaml.safe_load(Path(__file__).with_name("everything.yaml").read_text())


@pytest.fixture(scope="module", params=["defaults", "everything"])
def values(request, everything):
    return everything if request.param == "everything" else {}


@pytest.fixture(scope="module")
def objects(values):
    return render(values)
