import sqlite3
from contextlib import closing

import pyarrow.parquet
from sklearn.datasets import dump_svmlight_file, make_classification

from tests.manual.setups import _samples

_samples.write_orders()
_samples.write_days(2)
pyarrow.parquet.write_table(_samples.orders(2000), "orders.parquet")
dump_svmlight_file(*make_classification(random_state=0), "train.svm")
with closing(sqlite3.connect("shop.db")) as _database:
    _samples.orders(2000).to_pandas().astype({"ordered_at": str}).to_sql("orders", _database)
