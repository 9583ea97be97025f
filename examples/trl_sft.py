"""distilgpt2 learns Python's help texts, in TRL's `SFTTrainer` with a memory limit.

python examples/trl_sft.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
data = Dataset.from_dict({"text": list(topics.values())})
arguments = SFTConfig("checkpoints", max_steps=steps, use_cpu=True, bf16=False, max_length=128)
trainer = SFTTrainer("distilbert/distilgpt2", arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+1.5GB")
print(trainer.train().training_loss)
