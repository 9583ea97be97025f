import atexit
import logging
import os
import threading
from contextlib import ExitStack
from pathlib import Path

import pyarrow.fs
import pyarrow.parquet

from tests.manual.setups import _samples
from tests.tables import servers

logging.getLogger("werkzeug").setLevel(logging.ERROR)
_stack = ExitStack()
atexit.register(_stack.close)


def _start_servers():
    _s3 = _stack.enter_context(servers.s3_server())
    _web = _stack.enter_context(servers.web_server(Path.cwd()))
    os.environ.update(servers.s3_environment(_s3), ORDERS_URL=f"{_web.url}/orders.csv")


# The servers' threads inherit `daemon` from this one. Otherwise Python would wait for them at exit.
_starter = threading.Thread(target=_start_servers, daemon=True)
_starter.start()
_starter.join()

_samples.write_orders()
_store = pyarrow.fs.S3FileSystem(
    endpoint_override=os.environ["AWS_ENDPOINT_URL"], allow_bucket_creation=True
)
_store.create_dir("shop")
for _part in range(2):
    _table = _samples.orders(2000, _part)
    pyarrow.parquet.write_table(_table, f"shop/orders/{_part}.parquet", filesystem=_store)
