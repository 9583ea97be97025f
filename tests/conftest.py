import os
from pathlib import Path

import pytest

if not Path("/dev/nvidiactl").exists():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SNUGFIT_CACHE_DIR", str(folder))
    monkeypatch.delenv("SNUGFIT_CACHE_SIZE", raising=False)
    return folder
