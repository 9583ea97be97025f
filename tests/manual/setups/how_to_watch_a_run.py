from pathlib import Path

import torch

from tests.manual.setups._network import batches, language_model

model, loader = language_model(), batches(rows=2, tokens=16)
optimizer = torch.optim.AdamW(model.parameters())
Path("train.py").write_text("""
import sys
import torch

assert sys.argv[1:] == ["--epochs", "1"]
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(3):
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
""")
