"""Two processes under torchrun, on gloo."""

import pytest
import torch

import snugfit.nn
from benchmarks import divided
from snugfit.nn.parallel.group import select_device
from tests.nn.models import pairs, perceptron, squared_loss
from tests.platforms import linux_only


@pytest.mark.thorough
@linux_only
def test_ddp_fsdp_and_pipelines_give_one_processs_gradients():
    lines = divided.in_two_processes("tests.nn.in_a_group").splitlines()
    assert {line.split()[0] for line in lines} == {"ddp", "fsdp", "sharded", "pipeline"}


@pytest.mark.thorough
@linux_only
def test_a_model_that_fits_no_one_process_trains_in_two():
    (refused,) = divided.steps(divided.LIMIT, "alone")
    assert 'Start 2 with torchrun, and pass parallel="fsdp"' in refused["words"]
    for found in (x for way in ("fsdp", "pipeline") for x in divided.steps(divided.LIMIT, way)):
        assert found["peak"] <= divided.LIMIT < refused["needed"]
        assert found["losses"][-1] < found["losses"][0]


@pytest.mark.parametrize(("parallel", "words"), [("fsdp", "torchrun"), ("ddp", '"pipeline" or')])
def test_one_process_cannot_divide_a_model(parallel, words):
    optimizer = torch.optim.SGD((model := perceptron()).parameters())
    with pytest.raises(snugfit.InputError, match=words):
        snugfit.nn.plan(model, optimizer, squared_loss, pairs(), parallel=parallel)


@pytest.mark.parametrize(
    ("backends", "model", "expected"),
    [
        ("cuda:nccl", "cpu", "cuda:3"),  # as a bare `init_process_group()` has them beside a GPU
        ("cuda:nccl", "cuda:2", "cuda:2"),
        ("cpu:gloo,cuda:nccl", "cuda:2", "cuda:2"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
    ],
)
def test_each_process_takes_its_own_gpu(monkeypatch, backends, model, expected):
    chosen = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 7)
    for name, stub in {"device_count": lambda: 4, "current_device": int}.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    assert select_device(torch.device(model)) == torch.device(expected)
    assert chosen == [torch.device(expected)] * (expected != "cpu")
