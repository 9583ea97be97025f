import torch

from tests.manual.dry_run import enter_clone
from tests.manual.setups import _samples
from tests.manual.setups._network import batches, language_model

enter_clone()
_samples.write_orders()
model, loader = language_model(), batches()
optimizer = torch.optim.AdamW(model.parameters())
