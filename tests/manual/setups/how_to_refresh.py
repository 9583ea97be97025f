from tests.manual.setups import _samples

_samples.write_days(3)
_samples.write(_samples.orders(2000, 4, "2024-03-04", days=1), "incoming/04.csv")
_samples.write(_samples.orders(2000, 5, "2024-03-05", days=1), "incoming/05.csv")
