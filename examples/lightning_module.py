"""A convolutional network with BatchNorm, as a Lightning module with a memory limit.

python examples/lightning_module.py [STEPS]
"""

import sys

import lightning
import torch
from torch import nn

import snugfit.nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = (
            nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
            for _ in range(8)
        )
        self.layers = nn.Sequential(nn.Conv2d(1, 16, 1), *blocks, nn.Conv2d(16, 2, 1))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.layers(images).mean((2, 3)), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


labels = torch.randint(2, (256,))
images = torch.randn(256, 1, 64, 64) + 0.3 * labels[:, None, None, None]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 64)
steps = int(sys.argv[1]) if sys.argv[1:] else 12
trainer = lightning.Trainer(
    max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=False
)

trainer.fit(snugfit.nn.limit(Classifier(), "+300MB"), loader)
print(float(trainer.callback_metrics["loss"]))
