from contextlib import closing

import numpy as np
import psutil

from snugfit.data.spool import Spool
from snugfit.runtime.job import start_job
from tests.platforms import posix_only


@posix_only
def test_values_keep_their_order_and_their_files_go_as_they_are_read():
    with start_job() as job, closing(Spool(job)) as spool:
        before = psutil.Process().num_fds()
        for number in range(60):
            spool.add(np.full(10**6, number, np.uint8))
        seen = [(each[-1], psutil.Process().num_fds() - before) for each in spool.drain()]
        assert psutil.Process().num_fds() == before
    assert [number for number, _ in seen] == list(range(60))
    assert seen[0][1] > seen[30][1] > seen[-1][1]
