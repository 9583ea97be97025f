"""A pretrained ResNet-50 learns to tell bright images from dark ones, as a Lightning module.

python examples/lightning_module.py [STEPS]
"""

import sys

import lightning
import torch
from torch import nn
from transformers import ResNetForImageClassification

import snugfit.nn


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = ResNetForImageClassification.from_pretrained(
            "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
        ).train()

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images).logits, labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


labels = torch.randint(2, (64,))
images = torch.randn(64, 3, 160, 160) + 0.3 * labels[:, None, None, None]
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, labels), 16)
steps = int(sys.argv[1]) if sys.argv[1:] else 12
trainer = lightning.Trainer(
    max_steps=steps, accelerator="cpu", logger=False, enable_checkpointing=False
)

trainer.fit(snugfit.nn.limit(Classifier(), "+700MB"), loader)
print(float(trainer.callback_metrics["loss"]))
