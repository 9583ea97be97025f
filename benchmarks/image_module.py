"""A ResNet as a Lightning module, and generated images for it."""

from functools import partial

import lightning
import torch
import transformers
from torch.utils.checkpoint import checkpoint


class ImageModule(lightning.LightningModule):
    def __init__(self, small, dropout, on_step, checkpointed_stages=0):
        super().__init__()
        if small:
            sizes = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [2, 2]}
            self.net = transformers.ResNetModel(transformers.ResNetConfig(**sizes))
        else:
            self.net = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
        self.head = torch.nn.Sequential(
            torch.nn.Dropout(0.1 * dropout), torch.nn.Linear(self.net.config.hidden_sizes[-1], 10)
        )
        for stage in self.net.encoder.stages[:checkpointed_stages]:
            for layer in stage.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.on_step, self.history = on_step, []
        self.train()

    def training_step(self, batch):
        return self._loss(batch, "")

    def validation_step(self, batch):
        self._loss(batch, "eval_")

    def on_train_epoch_start(self):
        torch.manual_seed(self.current_epoch)  # Lightning's checkpoints hold no generator

    def on_train_batch_end(self, *_):
        self._note("loss", "accuracy")
        self.on_step()

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self._note("eval_loss", "eval_accuracy")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-5)

    def _loss(self, batch, prefix):
        logits = self.head(self.net(batch[0]).pooler_output.flatten(1))
        self.log(f"{prefix}loss", loss := torch.nn.functional.cross_entropy(logits, batch[1]))
        self.log(f"{prefix}accuracy", (logits.argmax(1) == batch[1]).float().mean())
        return loss

    def _note(self, *names):
        values = {name: float(self.trainer.callback_metrics[name]) for name in names}
        self.history.append(values | {"step": self.global_step})


def images(batches: int, rows: int, side: int):
    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return batches * rows

        def __getitem__(self, k):
            return torch.randn(3, side, side, generator=torch.Generator().manual_seed(k)), k % 10

    return torch.utils.data.DataLoader(Images(), rows)
