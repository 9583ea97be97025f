if __name__ == "__main__":  # each worker imports this file
    import atexit
    import os

    from dask.distributed import LocalCluster

    from tests.manual.setups import _samples

    _samples.write_days(2)
    _cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        memory_limit="2GB",
        host="127.0.0.1",
        dashboard_address=None,
    )
    atexit.register(_cluster.close)
    os.environ["SCHEDULER"] = _cluster.scheduler_address
