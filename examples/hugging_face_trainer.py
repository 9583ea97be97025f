"""A small GPT-2 learns the bytes of Python's help texts, in a `Trainer` with a memory limit.

python examples/hugging_face_trainer.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import snugfit.nn

rows = [torch.tensor(list(text.encode()[:256])) for text in topics.values() if len(text) > 256]
data = [{"input_ids": row, "labels": row} for row in rows]
config = GPT2Config(vocab_size=256, n_embd=64, n_layer=4, n_head=4, bos_token_id=0, eos_token_id=0)
steps = int(sys.argv[1]) if sys.argv[1:] else 30
arguments = TrainingArguments("checkpoints", max_steps=steps, logging_steps=1, use_cpu=True)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+250MB")
print(trainer.train().training_loss)
