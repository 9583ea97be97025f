"""Where a pass over the data runs: on this process's threads, or on Dask's workers."""
