import os
from collections.abc import Iterator

import pytest

from stretchmap.settings import Settings
from stretchmap.store.opening import open_store
from tests.cluster.servers import S3, Postgres
from tests.harness import Service, start_service
from tests.service.support import connect

# onnxruntime reports home by default, and some tests import it themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# As in a worker's child, since some tests read files under a memory limit.
os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"


def pytest_collection_modifyitems(items):
    # The library's files are many and quick. At the end, they keep every process busy until all are done.
    items.sort(key=lambda item: item.nodeid.startswith("tests/core/"))


@pytest.fixture(scope="session")
def service() -> Iterator[Service]:
    """A warm embedded service with default settings. It is shared, so its cache holds other tests' work."""
    with start_service() as running:
        yield running


@pytest.fixture
def http(service):
    with connect(service.url) as client:
        yield client


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3() -> Iterator[S3]:
    with S3() as server:
        yield server


@pytest.fixture
def no_settings(monkeypatch):
    """Keeps the developer's own settings out of a test that runs the service's code in this process."""
    for name in [name for name in os.environ if name.startswith("STRETCHMAP_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def store(tmp_path, no_settings):
    with open_store(Settings(data_dir=tmp_path)) as opened:
        yield opened


@pytest.fixture(params=["sqlite-folder", "postgresql-s3"])
def backend(request, tmp_path, no_settings, monkeypatch):
    """Settings for an empty store of each kind. `every_pair` adds the two mixed ones."""
    urls = {}
    if "postgresql" in request.param:
        urls["database_url"] = request.getfixturevalue("postgres").new_url()
    if "s3" in request.param:
        s3 = request.getfixturevalue("s3")
        urls["storage_url"] = s3.new_url()
        for name, value in s3.env.items():
            monkeypatch.setenv(name, value)
    return Settings(data_dir=tmp_path, **urls)


@pytest.fixture
def any_store(backend):
    with open_store(backend) as opened:
        yield opened
