"""distilgpt2 is rewarded for short words, in TRL's `GRPOTrainer` with a memory limit.

python examples/trl_grpo.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10


def short_words(completions, **_):
    return [len(text.split()) / (1 + len(text)) for text in completions]


data = Dataset.from_dict({"prompt": [f"In Python, {name} is" for name in topics]})
arguments = GRPOConfig(
    "checkpoints", max_steps=steps, use_cpu=True, bf16=False, max_completion_length=32
)
trainer = GRPOTrainer("distilbert/distilgpt2", short_words, arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+1.3GB")
print(trainer.train().training_loss)
