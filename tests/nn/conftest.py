import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Tests run side by side, and OpenMP's threads wait for each other by spinning."""
    torch.set_num_threads(1)
