"""distilgpt2 learns to score help texts, in TRL's `RewardTrainer` with a memory limit.

python examples/trl_reward.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from trl import RewardConfig, RewardTrainer

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
answers = [" " + " ".join(text.split()[:20]) for text in topics.values()]
prompts = [f"Explain {name}:" for name in topics]
data = Dataset.from_dict({"prompt": prompts, "chosen": answers, "rejected": answers[::-1]})
arguments = RewardConfig("checkpoints", max_steps=steps, use_cpu=True, bf16=False, max_length=96)
trainer = RewardTrainer("distilbert/distilgpt2", arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+1.3GB")
print(trainer.train().training_loss)
