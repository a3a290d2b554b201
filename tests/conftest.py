import pytest
from hypothesis import HealthCheck, settings

from tests.support import models
from tests.support.servers import Server

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a seeded float32 Granite."""
    return models.save(models.build("granitemoe"), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server for tests that leave it as they found it."""
    folder = models.save_scripted(tmp_path_factory.mktemp("scripted"))
    with Server(folder, "--max-batch-tokens=64", "--threads=1") as server:
        yield server.ready()
