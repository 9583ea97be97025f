"""The peers of `--auto-features`, each in a process of its own, and at its defaults where it can.

python -m benchmarks.feature_peers lightgbm|ebm|tfidf TRAIN TEST TARGET MODEL OUT

It writes the predictions for TEST to OUT, and prints the seconds that reading and fitting took.
"""

import sys
import time

import numpy as np
import pandas as pd

# At its defaults the EBM would take hours on flights. So it fits one of its 14 bags, and its pairs
# get this long.
_PAIR_SECONDS = 60


def for_trees(frame: pd.DataFrame) -> pd.DataFrame:
    """With a time as a number and its calendar's parts, as snugfit has them."""
    frame = frame.copy()
    if "time_hour" in frame:
        times = pd.to_datetime(frame.pop("time_hour"))
        frame["time"] = (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        for part in ("month", "day", "weekday", "hour"):
            frame[part] = getattr(times.dt, part)
    words = frame.select_dtypes(exclude="number")
    return frame.astype(dict.fromkeys(words, "category"))


def _lightgbm(model: str):
    import lightgbm

    if model == "logistic":
        return lightgbm.LGBMClassifier(verbose=-1)
    return lightgbm.LGBMRegressor(objective={"ridge": "l2"}.get(model, model), verbose=-1)


def _ebm(model: str):
    from interpret import glassbox

    clock = {"steps": 0, "end": np.inf}

    def is_late(_bag: int, steps: int, *_: object) -> bool:
        if steps < clock["steps"]:  # the pairs have begun
            clock["end"] = time.perf_counter() + _PAIR_SECONDS
        clock["steps"] = steps
        return time.perf_counter() > clock["end"]

    bags = {"outer_bags": 1, "callback": is_late}
    if model == "logistic":
        return glassbox.ExplainableBoostingClassifier(**bags)
    objective = "rmse" if model == "ridge" else f"{model}_deviance"
    return glassbox.ExplainableBoostingRegressor(objective=objective, **bags)


def _tfidf(_model: str):
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline

    words = make_column_transformer((TfidfVectorizer(ngram_range=(1, 2)), "text"))
    return make_pipeline(words, LogisticRegressionCV(Cs=np.logspace(0, 4, 5), cv=3, max_iter=1000))


def main(peer: str, train: str, test: str, target: str, model: str, out: str) -> None:
    start, prepared = time.perf_counter(), (lambda x: x) if peer == "tfidf" else for_trees
    frame = pd.read_csv(train)
    estimator = {"lightgbm": _lightgbm, "ebm": _ebm, "tfidf": _tfidf}[peer](model)
    estimator.fit(prepared(frame.drop(columns=target)), frame[target])
    print(time.perf_counter() - start)
    X = prepared(pd.read_csv(test).drop(columns=target))
    np.save(out, estimator.predict_proba(X)[:, 1] if model == "logistic" else estimator.predict(X))


if __name__ == "__main__":
    main(*sys.argv[1:])
