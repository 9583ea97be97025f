from tests.manual.setups import _samples

_samples.write_orders(3000)
_samples.write_reviews()
