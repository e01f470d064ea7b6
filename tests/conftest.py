import os
from collections.abc import Iterator

import pytest

from tests.cluster.servers import S3, Postgres
from tests.harness import Service, start_service
from tests.service.support import connect

# onnxruntime reports home by default, and some tests import it themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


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
