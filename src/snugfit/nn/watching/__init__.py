"""Where a training loop's memory and time go, seen from outside it."""
