from contextlib import closing

import numpy as np

from snugfit.data.spool import Spool
from snugfit.runtime.job import start_job
from tests.platforms import linux_only, open_paths


@linux_only
def test_values_keep_their_order_and_their_files_go_as_they_are_read(cache_folder):
    def files():
        return sum(cache_folder in path.parents for path in open_paths())

    with start_job() as job, closing(Spool(job)) as spool:
        for number in range(60):
            spool.add(np.full(10**6, number, np.uint8))
        seen = [(each[-1], files()) for each in spool.drain()]
        assert files() == 0
    assert [number for number, _ in seen] == list(range(60))
    assert seen[0][1] > seen[30][1] > seen[-1][1]
