from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("triton") else ["test_gpu*.py"]  # it is only built for Linux


@pytest.fixture(autouse=True)
def by_passes(request, override):
    """Here, small data stands in for large, and so takes the same routes."""
    override(may_solve_in_memory=bool(request.node.get_closest_marker("in_memory")))
