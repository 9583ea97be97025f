"""distilgpt2 learns to prefer the right help text, in TRL's `DPOTrainer` with a memory limit.

python examples/trl_dpo.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
answers = [" " + " ".join(text.split()[:20]) for text in topics.values()]
prompts = [f"Explain {name}:" for name in topics]
data = Dataset.from_dict({"prompt": prompts, "chosen": answers, "rejected": answers[::-1]})
arguments = DPOConfig("checkpoints", max_steps=steps, use_cpu=True, bf16=False, max_length=64)
trainer = DPOTrainer("distilbert/distilgpt2", args=arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+1.5GB")
print(trainer.train().training_loss)
