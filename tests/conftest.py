import gc
import os
from pathlib import Path

import pytest

os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # planning compiles many times
if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


def pytest_collection_finish():
    gc.freeze()  # or every collection would search the frameworks' millions of objects


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(folder))
    monkeypatch.delenv("SNUGFIT_CACHE_SIZE", raising=False)
    return folder
