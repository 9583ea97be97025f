"""A loop that loads slowly and leaks, for `watch` to find. It writes watch.html.

python examples/watch_a_loop.py [STEPS]
"""

import sys
import time

import torch
from torch import nn

import snugfit.nn


def batches(count):
    for _ in range(count):
        time.sleep(0.15)  # stands for decoding images
        yield torch.randn(8, 128, 128)


layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
model = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
optimizer = torch.optim.AdamW(model.parameters())
outputs = []

with snugfit.nn.watch(model, optimizer, memory_limit="1.5GB", report="watch.html") as watch:
    for batch in batches(int(sys.argv[1]) if sys.argv[1:] else 30):
        output = model(batch)
        (output - batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        outputs.append(output)

print([finding.kind for finding in watch.findings])
