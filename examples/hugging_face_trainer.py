"""distilgpt2 learns Python's help texts, in a `Trainer` with a memory limit.

python examples/hugging_face_trainer.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
tokenizer = AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
rows = tokenizer(list(topics.values()), truncation=True, max_length=128)["input_ids"]
data = [{"input_ids": row, "labels": row} for row in rows if len(row) == 128]
arguments = TrainingArguments("checkpoints", max_steps=steps, use_cpu=True)
trainer = Trainer(AutoModelForCausalLM.from_pretrained(name), arguments, train_dataset=data)

snugfit.nn.limit(trainer, "+1.5GB")
print(trainer.train().training_loss)
