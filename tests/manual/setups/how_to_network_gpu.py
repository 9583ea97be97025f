import torch

from tests.manual.setups._network import batches, language_model

if not torch.cuda.is_available():
    from tests.nn import simulated_device  # noqa: F401

device = "cuda" if torch.cuda.is_available() else "sim:0"
model, loader = language_model(), batches(rows=8, tokens=32)
