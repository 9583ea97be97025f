"""MiniLM learns which halves of a text belong together, on 64 pairs at once under a memory limit.

python examples/sentence_transformer.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
texts = [" ".join(text.split()) for text in topics.values()]
data = Dataset.from_dict(
    {"anchor": [x[:150] for x in texts], "positive": [x[150:300] for x in texts]}
)
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
arguments = SentenceTransformerTrainingArguments(
    "checkpoints", max_steps=steps, per_device_train_batch_size=64, use_cpu=True
)
trainer = SentenceTransformerTrainer(
    model, arguments, data, loss=MultipleNegativesRankingLoss(model)
)

snugfit.nn.limit(trainer, "+700MB")
print(trainer.train().training_loss)
