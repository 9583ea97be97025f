"""The sample tables that the how-to pages on linear models assume."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

CATEGORIES = np.array(["clothing", "electronics", "footwear", "furniture", "groceries"])
CHANNELS = np.array(["app", "phone", "web"])


def orders(rows, seed=0, first_day="2024-01-01", days=365):
    """Returns depend on the price by a curve, and on the discount only in clothing."""
    rng = np.random.default_rng(seed)
    category = rng.integers(len(CATEGORIES), size=rows)
    price = rng.gamma(2, 30, rows).round(2)
    discount, delivery_days = rng.integers(0, 50, rows), rng.integers(1, 15, rows)
    log_odds = -2.5 + np.array([3.0, 0.0, 1.5, -0.5, -2.0])[category] + 0.15 * delivery_days
    log_odds += 2 * np.exp(-(((price - 70) / 25) ** 2)) - 0.1 * discount * (category == 0)
    return pa.table(
        {
            "ordered_at": np.datetime64(first_day) + np.sort(rng.integers(days, size=rows)),
            "customer": [f"c{number}" for number in rng.integers(100, size=rows)],
            "category": CATEGORIES[category],
            "channel": rng.choice(CHANNELS, rows),
            "price": price,
            "discount": pa.array(discount, mask=rng.random(rows) < 0.02),
            "delivery_days": delivery_days,
            "returned": np.where(rng.logistic(size=rows) < log_odds, "yes", "no"),
        }
    )


def write(table, path):
    Path(path).parent.mkdir(exist_ok=True)
    pyarrow.csv.write_csv(table, path)


def write_orders(rows=5000):
    write(orders(rows), "orders.csv")
    new = orders(1000, seed=1)
    write(new.add_column(0, "order_id", pa.array(range(1, 1001))), "new_orders.csv")


def write_returns_model():
    import snugfit

    write_orders()
    data = snugfit.Dataset("orders.csv", target="returned")
    snugfit.LogisticRegression(random_state=0).fit(data).save("returns.model")


def write_days(count):
    for day in range(1, count + 1):
        write(orders(2000, day, f"2024-03-{day:02}", days=1), f"days/{day:02}.csv")


def write_policies(rows=5000):
    rng = np.random.default_rng(0)
    region = rng.choice(3, rows, p=[0.5, 0.3, 0.2])
    age, years = rng.integers(18, 80, rows), rng.uniform(0.1, 3, rows).round(2)
    rate = np.exp(-0.5 - 0.02 * age + np.array([0, -0.3, -0.6])[region])
    columns = {"region": np.array(["city", "suburb", "country"])[region], "age": age}
    write(pa.table(columns | {"years": years, "claims": rng.poisson(rate * years)}), "policies.csv")


def write_reviews(rows=1000):
    rng = np.random.default_rng(0)
    filler = [f"{start}{end}" for start in ("br", "cl", "st") for end in ("and", "ay", "ock", "ew")]
    is_good, is_negated = rng.random((2, rows)) < 0.5
    words = rng.choice(filler, (rows, 8))
    words[:, -2] = np.where(is_negated, "not", "so")
    words[:, -1] = np.where(is_good, "good", "bad")
    reviews = [" ".join(each) for each in words]
    write(pa.table({"review": reviews, "liked": is_good != is_negated}), "reviews.csv")
