"""A fine-tuning run in each of the trainers, on text from Python's reference manual.

The models are pretrained ones from the hub, or with `small=True` generated ones of a few MB.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics

import torch

KINDS = "trainer", "sft", "dpo", "reward", "grpo", "sentences", "lightning"
_WORDS = " ".join(topics.values()).split()
_SMALL_VOCABULARY = 4000


@dataclass
class FineTune:
    kind: str
    folder: Path
    rows: int = 8  # in a batch
    tokens: int = 128  # in a row, at most
    steps: int = 2
    dropout: bool = False
    small: bool = False
    options: dict = field(default_factory=dict)  # for the trainer's configuration
    on_step: Callable[[], None] = lambda: None  # after each

    def __post_init__(self):
        torch.manual_seed(0)
        self.options = dict(self.options)
        self.target = getattr(self, f"_{self.kind}")()  # what takes the limit

    def train(self, resume: bool = False) -> None:
        """A checkpoint is saved halfway, and that is where it resumes."""
        half = self.steps // 2
        if self.kind != "lightning":
            self.target.train(str(self.folder / f"checkpoint-{half}") if resume else None)
            return
        start = self.folder / f"step={half}.ckpt" if resume else None
        self._fitter.fit(self.target, *self._loaders, ckpt_path=start)

    def logs(self) -> dict[str, float]:
        """By step and name, without times and rates."""
        history = self.target.history if self.kind == "lightning" else self.target.state.log_history
        timed = "runtime", "per_second", "_time"
        return {
            f"{entry['step']} {name}": float(value)
            for entry in history
            for name, value in entry.items()
            if not any(each in name for each in timed)
        }

    def _texts(self, seed: int, tokens: int) -> list[str]:
        """Of uneven lengths. The first of each few is long enough to be cut."""
        generator = torch.Generator().manual_seed(seed)
        count = self.rows * self.steps * self.options.get("gradient_accumulation_steps", 1)
        starts = torch.randint(len(_WORDS) - tokens, (count,), generator=generator).tolist()
        lengths = (tokens if k % 4 < 3 else tokens // 3 for k in range(count))
        return [" ".join(_WORDS[a : a + n]) for a, n in zip(starts, lengths, strict=True)]

    def _tokenizer(self):
        import tokenizers
        import transformers

        if not self.small:
            tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
            tokenizer.pad_token = tokenizer.eos_token
            return tokenizer
        words = ["<pad>", "<end>", *dict.fromkeys(_WORDS)][:_SMALL_VOCABULARY]
        core = tokenizers.models.WordLevel({w: k for k, w in enumerate(words)}, unk_token="<pad>")
        (
            core := tokenizers.Tokenizer(core)
        ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
        )

    def _language_model(self, task: str = "AutoModelForCausalLM", **settings):
        import transformers

        task = getattr(transformers, task)
        if self.kind == "long":
            sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}
            sizes |= {"num_attention_heads": 4, "max_position_embeddings": self.tokens}
            return task.from_config(transformers.LlamaConfig(vocab_size=50257, **sizes))
        settings |= dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.1 * self.dropout)
        if not self.small:
            return task.from_pretrained("distilbert/distilgpt2", **settings)
        sizes = {"vocab_size": _SMALL_VOCABULARY, "n_embd": 128, "n_layer": 3, "n_head": 2}
        config = transformers.GPT2Config(bos_token_id=1, eos_token_id=1, **sizes, **settings)
        return task.from_config(config)

    def _arguments(self, kind, **more):
        every = {"logging_steps": 1, "eval_strategy": "steps"}
        every |= dict.fromkeys(["eval_steps", "save_steps"], self.steps // 2)
        quiet = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
        more |= {"per_device_train_batch_size": self.rows, "max_steps": self.steps}
        return kind(str(self.folder), **every | quiet | more | self.options)

    def _made(self, kind, columns, **parts):
        import datasets
        import transformers

        class Stepping(transformers.TrainerCallback):
            def on_step_end(_, *args, **kwargs):
                self.on_step()

        data = datasets.Dataset.from_dict(columns)
        held_out = data.select(range(min(len(data), parts.pop("held_out", 8))))
        trainer = kind(train_dataset=data, eval_dataset=held_out, callbacks=[Stepping], **parts)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer

    def _trainer(self):
        import transformers

        def accuracy(result):
            guesses, labels = result.predictions.argmax(-1)[:, :-1], result.label_ids[:, 1:]
            return {"accuracy": (guesses == labels)[labels >= 0].mean()}

        tokenizer = self._tokenizer()
        return self._made(
            transformers.Trainer,
            dict(tokenizer(self._texts(0, self.tokens), truncation=True, max_length=self.tokens)),
            model=self._language_model(),
            args=self._arguments(transformers.TrainingArguments),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            compute_metrics=accuracy,
        )

    def _sft(self):
        import trl

        return self._made(
            trl.SFTTrainer,
            {"text": self._texts(0, self.tokens)},
            model=self._language_model(),
            args=self._arguments(trl.SFTConfig, max_length=self.tokens),
            processing_class=self._tokenizer(),
        )

    _long = _sft

    def _preferences(self) -> dict[str, list[str]]:
        shares = {"prompt": 8, "chosen": 2, "rejected": 2}
        return {
            name: [f" {each}" for each in self._texts(seed, self.tokens // share)]
            for seed, (name, share) in enumerate(shares.items())
        }

    def _dpo(self):
        import trl

        settings = {"max_length": self.tokens, "disable_dropout": not self.dropout}
        return self._made(
            trl.DPOTrainer,
            self._preferences(),
            model=self._language_model(),
            ref_model=self._language_model() if self.small else None,
            args=self._arguments(trl.DPOConfig, **settings),
            processing_class=self._tokenizer(),
        )

    def _reward(self):
        import trl

        tokenizer = self._tokenizer()
        task, padding = "AutoModelForSequenceClassification", tokenizer.pad_token_id
        return self._made(
            trl.RewardTrainer,
            self._preferences(),
            model=self._language_model(task, num_labels=1, pad_token_id=padding),
            args=self._arguments(trl.RewardConfig, disable_dropout=not self.dropout),
            processing_class=tokenizer,
        )

    def _grpo(self):
        import trl

        def length(completions, **_):
            return [len(each) / 100 for each in completions]

        (tokenizer := self._tokenizer()).padding_side = "left"
        return self._made(
            trl.GRPOTrainer,
            {"prompt": self._texts(0, self.tokens // 2)},
            model=self._language_model(),
            reward_funcs=length,
            args=self._arguments(trl.GRPOConfig, max_completion_length=self.tokens // 4),
            processing_class=tokenizer,
            held_out=1,
        )

    def _sentences(self):
        import sentence_transformers as st
        import transformers
        from sentence_transformers.sentence_transformer import losses

        name = "sentence-transformers/all-MiniLM-L6-v2"
        if self.small:
            sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 3}
            config = transformers.BertConfig(
                vocab_size=_SMALL_VOCABULARY, num_attention_heads=2, **sizes
            )
            transformers.BertModel(config).save_pretrained(name := str(self.folder / "start"))
            self._tokenizer().save_pretrained(name)
        drops = ["hidden_dropout_prob", "attention_probs_dropout_prob"]
        model = st.SentenceTransformer(name, config_kwargs=dict.fromkeys(drops, 0.1 * self.dropout))
        model.max_seq_length, loss = self.tokens, losses.MultipleNegativesRankingLoss(model)
        if rows := self.options.pop("mini_batch_size", 0):
            loss = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=rows)
        return self._made(
            st.SentenceTransformerTrainer,
            {"anchor": self._texts(0, self.tokens), "positive": self._texts(1, self.tokens)},
            model=model,
            loss=loss,
            args=self._arguments(st.SentenceTransformerTrainingArguments),
        )

    def _lightning(self):
        """ResNet-50 on generated images, whose side is `tokens`."""
        import lightning

        from benchmarks.image_module import ImageModule, images

        module = ImageModule(self.small, self.dropout, self.on_step, **self.options)
        saving = lightning.pytorch.callbacks.ModelCheckpoint(self.folder, "{step}", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        self._fitter = lightning.Trainer(
            max_epochs=2, gradient_clip_val=1.0, callbacks=saving, accelerator="cpu", **quiet
        )
        self._loaders = [images(n, self.rows, self.tokens) for n in (self.steps // 2, 1)]
        return module
