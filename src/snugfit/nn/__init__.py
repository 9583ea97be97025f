"""Fit a PyTorch training step into a memory limit, with the same update."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("snugfit.nn needs PyTorch. Install it: pip install 'snugfit[torch]'")
    raise

from snugfit.nn.estimation import Estimate, estimate
from snugfit.nn.plans import Plan, plan
from snugfit.nn.prefetching import prefetch
from snugfit.nn.trainers.limiting import limit
from snugfit.nn.watching.watches import Watch, watch

__all__ = ["Estimate", "Plan", "Watch", "estimate", "limit", "plan", "prefetch", "watch"]
