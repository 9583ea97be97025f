"""Each library's trainer, at its defaults, with a limit and without."""

import sys
from contextlib import nullcontext

import pytest

import snugfit.nn
from benchmarks import process, trainers, tuning
from benchmarks.fine_tunes import KINDS, FineTune
from tests.helpers import thorough
from tests.nn import comparing as c
from tests.nn.test_own_loop import HOSTED
from tests.platforms import linux_only

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*gradient_checkpointing")


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [thorough(False), True])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.thorough
def test_every_logged_value_is_the_unlimited_runs(tmp_path, capsys, kind, dropout):
    def logs(is_limited):
        tune = FineTune(kind, tmp_path, rows=8, tokens=32, dropout=dropout, small=True)
        with c.forcing(HOSTED | c.ROW_TILES) if is_limited else nullcontext():
            if is_limited:
                snugfit.nn.limit(tune.target, same_masks=dropout)
            tune.train()
        return tune.logs()

    assert logs(True) == pytest.approx(logs(False), rel=1e-4, abs=1e-5)
    assert "the update in slices" in capsys.readouterr().err


SIZES = {"sentences": {"rows": 96}, "lightning": {"rows": 64, "tokens": 192}}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", ["trainer", "dpo", "sentences", "lightning"])
def test_a_run_trains_evaluates_saves_and_resumes_under_its_limit(tmp_path, kind):
    settings = SIZES.get(kind, {"rows": 32})
    limit, plain, limited = trainers.compare(kind, tmp_path, small=True, **settings)
    for ours, theirs in zip(limited, plain, strict=True):
        assert ours["peak"] <= limit < theirs["peak"]
        assert trainers.difference(ours, theirs) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("kind", "rows", "tokens"), [("lightning", 16, 224), ("sentences", 128, 64)]
)
def test_two_calls_in_a_step_fit_the_limit_that_is_advised(kind, rows, tokens):
    """A trial and the first call leave more of PyTorch loaded than a refusal has seen."""
    sizes = {"rows": rows, "tokens": tokens}
    limit = tuning.started(kind, sizes, 10**6, steps=1).end().facts["needed"]
    facts = tuning.started(kind, sizes, limit, steps=2).end().facts
    assert 0.95 * facts["predicted"] <= facts["peak"] <= limit


_RESUMING = """
import sys, torch, transformers, snugfit.nn
from snugfit.memory import meter
class Net(torch.nn.Sequential):
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(super().forward(x), labels)}
torch.set_num_threads(1)
model, row = Net(*(torch.nn.Linear(1024, 1024) for _ in range(32))), torch.ones(1024)
arguments = transformers.TrainingArguments(sys.argv[1], max_steps=2, save_steps=1, use_cpu=True)
trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": row, "labels": row}] * 8)
snugfit.nn.limit(trainer, limit := meter.resident() + 270_000_000).train()
trainer.train(sys.argv[1] + "/checkpoint-1")
print(limit)
"""


@pytest.mark.thorough
@linux_only
def test_a_state_larger_than_the_room_is_saved_and_loaded(tmp_path):
    ran = process.run(sys.executable, "-c", _RESUMING, tmp_path).checked()
    assert ran.peak <= int(ran.stdout.splitlines()[-1])


_IN_A_GROUP = """
import os, pathlib, sys, torch, snugfit.nn
from benchmarks.fine_tunes import FineTune
from tests.nn import comparing as c
from tests.nn.test_own_loop import HOSTED

def logs(kind, techniques):
    options = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2}
    tune = FineTune(kind, pathlib.Path(sys.argv[1]), 4, 32, small=True, options=options)
    with c.forcing(techniques):
        (snugfit.nn.limit(tune.target) if techniques else tune.target).train()
    assert isinstance(tune.target.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return tune.logs()

own = [HOSTED, c.CACHED | c.STATE_AWAY][int(os.environ["RANK"])]  # each has a plan of its own
for kind in ("sft", "dpo"):
    torch.testing.assert_close(logs(kind, own), logs(kind, {}), rtol=1e-4, atol=1e-5)
"""


@pytest.mark.thorough
@linux_only
def test_under_torchrun(tmp_path):
    (script := tmp_path / "train.py").write_text(_IN_A_GROUP)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    ran = process.run(
        sys.executable, *launch, "--nproc-per-node=2", script, tmp_path, env={"PYTHONPATH": "."}
    )
    assert "cached gradients" in ran.checked().stderr
