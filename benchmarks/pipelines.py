"""The usual way from a CSV file to a model: pandas, scikit-learn's encoders, and a solver.

python -m benchmarks.pipelines SOLVER ITERATIONS TRAIN HELD_OUT

Prints the seconds from process start to a fitted model, then its held-out log loss.
"""

import sys
import time

import numpy as np
import pandas as pd
import psutil
from sklearn.preprocessing import OneHotEncoder

from benchmarks import contenders


def read_clicks(path: str) -> tuple[pd.DataFrame, np.ndarray]:
    # Of pandas' readers and types, this pair gets through OneHotEncoder the fastest.
    frame = pd.read_csv(path, engine="pyarrow", dtype=str)
    return frame.drop(columns="click"), frame["click"].astype(int).to_numpy()


if __name__ == "__main__":
    name, effort, train, held_out = sys.argv[1:]
    prepare, dtype = contenders.LIBRARIES[name]
    frame, y = read_clicks(train)
    encoder = OneHotEncoder(handle_unknown="ignore", dtype=dtype)
    X = encoder.fit_transform(frame)
    del frame
    coef = np.ravel(prepare(X, y, int(effort))()).astype(float)
    seconds = time.time() - psutil.Process().create_time()

    def losses(X, y):
        return np.logaddexp(0, -(2.0 * y - 1) * (X @ coef))

    frame, new_y = read_clicks(held_out)
    print(seconds, losses(encoder.transform(frame), new_y).mean())
