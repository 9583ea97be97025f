import pytest


@pytest.fixture(autouse=True)
def by_passes(request, override):
    """Here, small data stands in for large, and so takes the same routes."""
    override(may_solve_in_memory=bool(request.node.get_closest_marker("in_memory")))
