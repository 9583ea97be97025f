"""Small networks, each with a loss function and uneven batches."""

import torch
import torch.nn.functional as F
from torch import nn

ROWS, TOKENS, WIDTH, WORDS = 6, 48, 128, 8500  # large enough to be offloaded and sliced


def own_loss(model, batch):
    return model(**batch).loss


def text(seed=0, rows=ROWS, tokens=TOKENS):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, WORDS, (rows, tokens), generator=generator)
    mask = torch.arange(tokens) < torch.randint(2, tokens + 1, (rows, 1), generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images(seed=0):
    generator = torch.Generator().manual_seed(seed)
    pixels = torch.randn(ROWS, 3, 64, 64, generator=generator)
    return {"pixel_values": pixels, "labels": torch.randint(2, (ROWS,), generator=generator)}


def transformer(name, dropout=0.0):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": 256, "num_hidden_layers": 2}
    words = {"vocab_size": WORDS, "bos_token_id": 1, "eos_token_id": 1}
    decoder = sizes | words | {"num_attention_heads": 4, "num_key_value_heads": 2}
    if name == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=WIDTH, n_layer=2, n_head=4, **words, **drops)
        )
    if name == "llama":
        return hf.LlamaForCausalLM(hf.LlamaConfig(**decoder, attention_dropout=dropout))
    if name == "mixtral":
        experts = {"num_local_experts": 4, "output_router_logits": True}
        return hf.MixtralForCausalLM(hf.MixtralConfig(**decoder, **experts))
    if name == "t5":
        shape = {"d_model": WIDTH, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4}
        config = hf.T5Config(
            vocab_size=WORDS, dropout_rate=dropout, decoder_start_token_id=0, **shape
        )
        return hf.T5ForConditionalGeneration(config)
    if name == "distilbert":
        shape = {"dim": WIDTH, "hidden_dim": 256, "n_layers": 2, "n_heads": 4}
        drops = {"dropout": dropout, "attention_dropout": dropout}
        return hf.DistilBertForMaskedLM(hf.DistilBertConfig(vocab_size=WORDS, **shape, **drops))
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[64, 256], depths=[2, 2])
    return hf.ResNetForImageClassification(config)


class Tagger(nn.Module):
    """Tied weights, and PyTorch's own attention, which reads its children's weights."""

    def __init__(self, dropout=0.0, width=WIDTH, layers=2, words=WORDS):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(words, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, words)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def tagging_loss(model, batch, **options):
    logits = model(batch["input_ids"])
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def perceptron(middle=nn.Identity, width=256):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), middle(width), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*blocks)


def pairs(seed=0, rows=128, width=256):
    return tuple(torch.randn(2, rows, width, generator=torch.Generator().manual_seed(seed)))


def squared_loss(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])
