import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

# Before torch is imported. Two test processes share the cores, and its idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from tests.support.interpreter import mend_interpreter
from tests.support.kernels import GPU

if GPU in (None, "cpu"):
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    mend_interpreter()

_USUAL_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ["XDG_CACHE_HOME"] = (_cache := tempfile.TemporaryDirectory()).name  # for converted layers
os.environ.setdefault("HF_HOME", str(_USUAL_CACHE / "huggingface"))

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    # On a GPU each step of shrinking would compile the kernel again.
    phases=list(Phase) if GPU is None else [Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """Each placement collects garbage, which takes half a second if it walks torch and transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a seeded float32 Granite."""
    from tests.support import models

    return models.save(models.build("granitemoe"), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server for tests that leave it as they found it. Each token takes a step."""
    from tests.support import models
    from tests.support.servers import Server  # the kernels' tests run where its imports are missing

    folder = models.save_scripted(tmp_path_factory.mktemp("scripted"))
    options = "--max-batch-tokens=64", "--threads=1", "--expert-metrics", "--speculate=off"
    with Server(folder, *options) as server:
        yield server.ready()


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    """A server that reasons and calls tools, behind a key. Tests leave it as they found it."""
    from tests.support import agents

    with agents.server(tmp_path_factory.mktemp("agent")) as server:
        yield server.ready()
