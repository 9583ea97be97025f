"""distilgpt2 learns Python's help texts and then writes one, in a plain loop with a memory limit.

python examples/own_loop.py [STEPS]
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit.nn

steps = int(sys.argv[1]) if sys.argv[1:] else 10
tokenizer = AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
ids = tokenizer(" ".join(topics.values()), return_tensors="pt", verbose=False).input_ids[0]
model = AutoModelForCausalLM.from_pretrained(name).train()
optimizer = torch.optim.AdamW(model.parameters(), 5e-5)

snugfit.nn.limit(model, "+1.5GB", optimizer=optimizer)
for batch in ids.unfold(0, 128, 128).split(8)[:steps]:
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

print(tokenizer.decode(model.eval().generate(ids[None, :20], max_new_tokens=20)[0]))
print(loss.item())
