from tests.manual.setups import _samples

_samples.write_orders()
