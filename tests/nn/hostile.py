"""Models from parts that make a technique change the update, unless the planner notices."""

import contextvars
import os
import random
import threading
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import snugfit.nn
from snugfit.nn.techniques.registry import TECHNIQUES
from tests.nn import comparing as c

WIDTH, WORDS, TOKENS = 128, 1000, 32
LOCAL, VARIABLE, KEY = threading.local(), contextvars.ContextVar("scale", default=1.0), "TEST_SCALE"


class Attach(torch.autograd.Function):
    """Trains an auxiliary loss without adding it to the loss."""

    @staticmethod
    def forward(context, hidden, auxiliary):
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(())


class Changed(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, change):
        context.change = change
        return hidden.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


class Block(nn.Module):
    """`part` names the method that acts on its hidden values."""

    def __init__(self, part="nothing"):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.part, self.calls, self.generator = part, 0, torch.Generator()
        self.router = nn.Linear(2 * WIDTH, 4) if "auxiliary" in part else None
        self.norm = nn.BatchNorm1d(2 * WIDTH) if part == "batch_norm" else None
        self.register_buffer("average", torch.zeros(2 * WIDTH))
        self.strength = 1.0  # for a test to raise from 0

    def add_hooks(self):
        """After any move, which may lose them."""
        if self.part == "weight_hook":
            self.up.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        if self.part == "module_hook":
            self.up.register_full_backward_hook(
                lambda _, given, __: (F.normalize(given[0], dim=0),)
            )

    def forward(self, x):
        hidden = self.up(x)
        hidden = getattr(self, self.part, lambda each: each)(hidden)
        return x + self.down(F.gelu(hidden) * hidden.sigmoid())

    def auxiliary_loss(self, x):
        return Attach.apply(x, self.strength * self.router(x).logsumexp(-1).square().mean())

    def later_auxiliary_loss(self, x):
        return self.auxiliary_loss(x) if self.strength else x

    def clipped_backward(self, x):
        return Changed.apply(x, lambda gradient: gradient / (gradient.norm() / 0.05).clamp(min=1))

    def centred_backward(self, x):
        return Changed.apply(x, lambda gradient: gradient - gradient.mean(0))

    def reversed_backward(self, x):
        return Changed.apply(x, torch.neg)

    def tensor_hook(self, x):
        if self.strength and x.requires_grad:
            x.register_hook(lambda gradient: gradient / (gradient.norm() / 0.05).clamp(min=1))
        return x

    def thread_context(self, x):
        return x * getattr(LOCAL, "scale", 1.0)

    def context_variable(self, x):
        return x * VARIABLE.get()

    def hidden_context(self, x):
        """No snapshot reaches the environment."""
        return x * (1 + self.strength * float(os.environ.get(KEY, 0)))

    def counter(self, x):
        self.calls += 1
        return x * (1 + 0.1 * self.calls)

    def batch_norm(self, x):
        return self.norm(x.flatten(0, 1)).view_as(x)

    def batch_mean(self, x):
        return x - x.mean(0)

    def straight_through_mean(self, x):
        mean = x.mean(0).square()
        return x + (mean - mean.detach())

    def moving_average(self, x):
        self.average.lerp_(x.detach().mean((0, 1)), 0.5)
        return x - self.average

    def later_mixup(self, x):
        return x.lerp(x.flip(0), 0.3) if self.strength else x

    def later_noise(self, x):
        return x + torch.randn(x.shape[-1]).to(x.device) if self.strength else x

    def dropout(self, x):
        return F.dropout(x, 0.3)

    def own_generator(self, x):
        return x * torch.rand(x.shape[-1], generator=self.generator).to(x.device)

    def python_random(self, x):
        return x * random.uniform(0.5, 1.5)

    def branch(self, x):
        """Only a whole batch passes the threshold."""
        return 2 * x if x.detach().abs().sum() > 0.4 * 6 * TOKENS * 2 * WIDTH else x

    def routing(self, x):
        rows = x.flatten(0, 1)
        (chosen,) = (rows[:, 0] > 0).nonzero(as_tuple=True)
        return rows.index_add(0, chosen, rows[chosen].tanh()).view_as(x)


HARMLESS = "nothing", "reversed_backward", "thread_context", "context_variable", "routing"
IN_BLOCKS = [
    *(name for name in vars(Block) if name[0] != "_" and name not in ("forward", "add_hooks")),
    *("weight_hook", "module_hook"),
]
IN_THE_MODEL = "shared_block", "tied_head", "functional_call", "parents_hook", "frozen"


class Model(nn.Module):
    def __init__(self, parts, device="cpu", depth=8):
        super().__init__()
        torch.manual_seed(0)
        self.parts, own = parts, [each for each in parts if each not in IN_THE_MODEL]
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block(*own[k // 2 : k // 2 + 1]) for k in range(depth)))
        if "shared_block" in parts:
            self.blocks[-2] = self.blocks[0]
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.to(device)
        if "tied_head" in parts:
            self.head.weight = self.embedding.weight
        for block in set(self.blocks):
            block.add_hooks()
        if "frozen" in parts:  # last, since a frozen weight takes no hook
            self.blocks[2:].requires_grad_(False)

    def forward(self, ids):
        x = self.embedding(ids)
        with self._context():
            x = self.blocks(x)
        return self.head(x)

    @contextmanager
    def _context(self):
        LOCAL.scale, token, os.environ[KEY] = 2.0, VARIABLE.set(2.0), "1"
        doubled = self.blocks if "parents_hook" in self.parts else ()
        hooks = [each.down.register_forward_pre_hook(lambda _, x: 2 * x[0]) for each in doubled]
        try:
            yield
        finally:
            del LOCAL.scale, os.environ[KEY]
            VARIABLE.reset(token)
            for each in hooks:
                each.remove()


def loss_fn(model, batch):
    if "functional_call" in model.parts:
        names = "blocks.1.down.weight", "head.weight"
        other = {name: 1.5 * model.get_parameter(name) for name in names}
        logits = torch.func.functional_call(model, other, batch[0], tie_weights=False)
    else:
        logits = model(batch[0])
    return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


def batch_of(seed, rows=8, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    ids, labels = torch.randint(WORDS, (2, rows, TOKENS), generator=generator)
    is_word = torch.arange(TOKENS) < torch.randint(4, TOKENS, (rows, 1), generator=generator)
    return ids.to(device), labels.where(is_word, -100).to(device)


def gradients(model, optimizer, step, batches, strengths):
    """After each step, the momentum of each weight, and the buffers."""
    found = []
    for number, (batch, strength) in enumerate(zip(batches, strengths, strict=True)):
        for block in model.blocks:
            block.strength = strength
        torch.manual_seed(number)
        random.seed(number)
        step(batch)
        found += [each.to("cpu", copy=True) for each in (*c.state_of(optimizer), *model.buffers())]
    return found


def compare(parts, planned, rows=8, device="cpu", strengths=(1.0, 1.0)):
    """`planned(model, optimizer, batch)` makes the plan, which is returned."""
    batches = [batch_of(seed, rows, device) for seed in range(len(strengths))]
    plain = Model(parts, device)
    theirs = c.SGD(plain.parameters())
    step = lambda batch: c.plain_step(plain, theirs, loss_fn, batch)  # noqa: E731
    expected = gradients(plain, theirs, step, batches, strengths)
    plain = theirs = None
    ours = c.SGD((model := Model(parts)).parameters())
    for block in model.blocks:
        block.strength = strengths[0]
    with planned(model, ours, batches[0]) as plan:
        found = gradients(model, ours, plan.step, batches, strengths)
    floor = 1e-6 * max(float(each.float().norm()) for each in expected)
    for one, other in zip(found, expected, strict=True):
        assert (one - other).float().norm() <= 2e-4 * other.float().norm() + floor, (parts, plan)
    return plan


def _favouring(kind):
    """It seems the fastest. Among those that save the same, the cheapest would always win."""

    def price(self, timeline, own=kind.price):
        own(self, timeline)
        timeline.seconds -= 100 * (type(self) is kind)

    return mock.patch.object(kind, "price", price)


def try_random_models(seeds, planned, device="cpu"):
    """`planned` also takes a share of the plain peak. Returns how often each technique was used."""
    used, refused = Counter(), []
    for seed in seeds:
        rng = random.Random(seed)
        kinds = IN_BLOCKS if seed % 3 else HARMLESS
        parts = [
            kinds[seed % len(kinds)],
            *rng.sample(kinds, 1),
            *rng.sample(IN_THE_MODEL, seed % 2),
        ]
        share, strengths = rng.uniform(0.25, 0.95), (rng.choice([0.0, 1.0]), 1.0)
        rows = rng.choice([8, 16])
        try:
            with _favouring(TECHNIQUES[(seed + 1) % len(TECHNIQUES)]):
                plan = compare(parts, lambda *a, s=share: planned(*a, s), rows, device, strengths)
        except snugfit.MemoryLimitError as error:
            refused.append(f"{parts} at {share:.2f}: {error}")
        else:
            used.update(c.kinds_of(plan))
    assert len(refused) <= 0.2 * len(seeds), "\n".join(refused)
    return used
