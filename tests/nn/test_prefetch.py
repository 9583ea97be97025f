import threading

import pytest
import torch

import snugfit.nn

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
def test_it_gives_the_loaders_own_batches_in_each_epoch(device):
    loader = torch.utils.data.DataLoader([{"x": k, "name": str(k)} for k in range(20)], 3, True)

    def epochs(batches):
        torch.manual_seed(0)
        return [
            (b["x"].tolist(), b["name"], float(torch.rand(()))) for _ in range(2) for b in batches
        ]

    assert epochs(ahead := snugfit.nn.prefetch(loader, device)) == epochs(loader)
    assert len(ahead) == 7
    assert next(iter(ahead))["x"].device.type == device


def test_it_loads_exactly_one_batch_ahead_and_passes_a_failure_on():
    started, threads = [threading.Event() for _ in range(4)], set(threading.enumerate())

    def batches():
        for event in started[:3]:
            event.set()
            yield torch.ones(1)
        raise KeyError("a bad row")

    ahead = iter(snugfit.nn.prefetch(batches()))
    next(ahead)
    assert started[1].wait(30)
    assert not started[2].wait(0.05)
    with pytest.raises(KeyError, match="a bad row"):
        list(ahead)
    assert set(threading.enumerate()) <= threads


def test_a_loaders_draws_leave_the_models_generator_alone():
    def noise():
        while True:
            yield (
                torch.rand(3)
                + torch.empty(3).normal_()
                + torch.randn_like(torch.ones(3))
                + torch.dropout(torch.randint(1, 9, (3,)) * 1.0, 0.5, True)
            )

    ahead = iter(snugfit.nn.prefetch(noise()))
    torch.manual_seed(0)
    next(ahead)
    torch.manual_seed(1)
    before, drawn = torch.get_rng_state(), [float(next(ahead)[0]) for _ in range(5)]
    assert torch.equal(torch.get_rng_state(), before)
    assert len(set(drawn)) == 5
