"""Real architectures with random weights, and batches for them. Nothing is downloaded."""

from pathlib import Path

import torch
import transformers as hf

FROZEN_LLAMA = hf.LlamaConfig(
    hidden_size=1536, intermediate_size=4096, num_hidden_layers=16, num_attention_heads=12
)

TINY_GPT2 = hf.GPT2Config(
    vocab_size=100, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
)

# With distilgpt2's modules and operators, and next to no arithmetic.
NARROW_GPT2 = hf.GPT2Config(vocab_size=100, n_embd=12, n_layer=6, bos_token_id=1, eos_token_id=1)


def _text(words: int, rows: int, tokens: int) -> dict:
    ids = torch.randint(words, (rows, tokens))
    return {"input_ids": ids, "labels": ids}


def _images(rows: int) -> dict:
    return {"pixel_values": torch.randn(rows, 3, 224, 224), "labels": torch.randint(1000, (rows,))}


def _small_llama():
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": 8}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_attention_heads=8))


def _with_lora(folder: str):
    import peft

    config = peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(hf.LlamaForCausalLM.from_pretrained(folder), config)


def save_frozen_llama(folder: Path) -> None:
    hf.LlamaForCausalLM(FROZEN_LLAMA).save_pretrained(folder)


def build(name: str):
    """A name that is not known is the folder of a model for LoRA."""
    torch.manual_seed(0)
    makers = {
        "distilgpt2": lambda: (hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6)), _text(50257, 8, 256)),
        "narrow-distilgpt2": lambda: (hf.GPT2LMHeadModel(NARROW_GPT2), _text(100, 8, 4)),
        "DistilBERT": lambda: (
            hf.DistilBertForMaskedLM(hf.DistilBertConfig()),
            _text(30522, 4, 128),
        ),
        "T5-small": lambda: (
            hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)),
            _text(32128, 4, 128),
        ),
        "ResNet-50": lambda: (
            hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
            _images(8),
        ),
        "ViT-base": lambda: (
            hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)),
            _images(3),
        ),
        "Llama-58M": lambda: (_small_llama(), _text(32000, 4, 256)),
        "tiny": lambda: (hf.GPT2LMHeadModel(TINY_GPT2), _text(100, 1, 16)),
    }
    model, batch = makers[name]() if name in makers else (_with_lora(name), _text(32000, 2, 128))
    return model.train(), batch
