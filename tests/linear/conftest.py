import pytest

from snugfit.linear.solvers import in_memory


@pytest.fixture(autouse=True)
def by_passes(request, monkeypatch):
    """Here, small data stands in for large, and so takes the same routes."""
    if not request.node.get_closest_marker("in_memory"):
        monkeypatch.setattr(in_memory, "_MOST_TASKS", 0)
