"""A script that knows nothing of snugfit: faulty_loop.py FAULT [mended]."""

import ctypes
import sys
import time

import psutil
import torch
from torch import nn

fault, mended = sys.argv[1], sys.argv[2:] == ["mended"]
planted = None if mended else fault
if fault == "fragmentation" and mended:
    ctypes.CDLL(None).mallopt(-3, 65536)  # as MALLOC_MMAP_THRESHOLD_ does
elif fault == "fragmentation":  # by itself, glibc keeps these blocks in its heap only on most runs
    ctypes.CDLL(None).mallopt(-3, 2**25)
    ctypes.CDLL(None).mallopt(-1, 2**30)
width = 250 if planted == "sizes" else 256


class Tokens(nn.Module):
    def forward(self, x):
        if planted == "operators":
            return torch.stack([torch.sigmoid(2 * row + 1) for row in x])
        return torch.sigmoid(2 * x + 1)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, k):
        time.sleep(0.08 if planted == "loader" else 0)
        return ROW.expand(128, 256)


def batches():
    if fault == "fragmentation":  # each batch is too large for the holes that the last one left
        return [ROW.expand(18_000 + 1500 * k, 256) for k in range(8)]
    if fault == "memory":
        return [ROW.expand(rows, 256) for rows in (64, 64, 64, 64 if mended else 100_000)]
    return (
        torch.utils.data.DataLoader(Rows(), None)
        if fault == "loader"
        else [ROW.expand(128, 256)] * 24
    )


ROW = torch.ones(256)
layers = [nn.Linear(256, width), Tokens(), nn.Linear(width, 256)]
if fault == "fragmentation":
    layers = [nn.LayerNorm(256), Tokens(), nn.LayerNorm(256)]
model = nn.Sequential(*layers, *(nn.Linear(256, 256) for _ in range(6 * (fault == "loader"))))
optimizer = torch.optim.Adam(model.parameters())
total, history, notes = 0, [], []
for step, batch in enumerate(batches()):
    if fault == "memory" and step == 2:
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**28, -1))
    output = model(batch)
    loss = output.square().mean()
    notes.append(torch.zeros(100))  # small and lasting, amid the large and passing
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if planted == "sum":
        total += loss
    elif planted == "list":
        history.append({"step": step, "output": output.detach()})
    else:
        total += (loss * len(batch)).item()
        history.append(loss.item())
