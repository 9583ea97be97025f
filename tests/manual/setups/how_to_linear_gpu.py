import os

from tests.manual.setups import _samples

os.environ["TRITON_INTERPRET"] = "1"
_samples.write_orders(60)  # the interpreter is slow
