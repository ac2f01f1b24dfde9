import shutil

import pytest

from tests.models.samples import status_of, tiny_training, write_coco


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def finished(data, tmp_path_factory):
    """The folder of an unbroken run, which no test may change."""
    out = tmp_path_factory.mktemp("finished")
    assert status_of(*tiny_training(data, out)) == 0
    yield out
    shutil.rmtree(out)


@pytest.fixture
def out(tmp_path):
    """A run's folder, removed afterwards because it takes hundreds of megabytes."""
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
