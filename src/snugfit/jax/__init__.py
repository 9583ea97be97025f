"""Fit a JAX training step, or a gradient, into a memory limit, by XLA's own analysis."""

try:
    import jax  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("snugfit.jax needs JAX. Install it: pip install 'snugfit[jax]'")
    raise

from snugfit.jax.planning import plan, plan_step

__all__ = ["plan", "plan_step"]
