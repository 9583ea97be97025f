"""A tiny language model with random weights, and batches for it."""

import torch
import transformers

WORDS = 4000


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def batches(count=2, rows=32, tokens=128):
    ids = torch.randint(WORDS, (count, rows, tokens), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in ids]
