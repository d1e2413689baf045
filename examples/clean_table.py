"""Clean a table: fill its gaps, and find the cells whose decimal point has slipped.

The Wisconsin diagnostic breast cancer data are W. Wolberg, W. Street and O. Mangasarian's, as scikit-learn ships them.
"""

import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

import thesis_ext as tx
from examples.pictures import figure


def main(picture):
    truth, rng = load_breast_cancer(as_frame=True).data, np.random.default_rng(0)
    rows, columns = rng.choice(len(truth), 20, replace=False), rng.integers(truth.shape[1], size=20)
    factors = np.where(rng.random(truth.shape) < 0.1, np.nan, 1.0)
    factors[rows, columns] = 10
    dirty, gaps, has_typo = truth * factors, np.isnan(factors), (factors == 10).any(axis=1)

    model = tx.SurfaceModel(progress=False).fit(dirty)
    filled, report = model.impute(dirty), model.explain(dirty)

    fills, hidden = (((table - truth.mean()) / truth.std()).to_numpy()[gaps] for table in (filled, truth))
    with figure(picture, (6.0, 2.4)) as canvas:
        left, right = canvas.subplots(1, 2)
        left.plot(hidden, fills, ".", markersize=2)
        left.set(xlabel="hidden value (standardised)", ylabel="fill")
        for name, chosen in (("clean", ~has_typo), ("with a typo", has_typo)):
            right.plot(np.flatnonzero(chosen), report["score"][chosen], ".", label=name)
        right.set(xlabel="row", ylabel="score")
        canvas.legend(loc="outside upper right", ncols=2)
    return {
        "error of the fills, column means": np.sqrt(np.mean(hidden**2)),
        "error of the fills, model": np.sqrt(np.mean((fills - hidden) ** 2)),
        "ROC AUC for rows with a typo": roc_auc_score(has_typo, -report["score"]),
        "typos whose column is named": np.mean(report["column"].to_numpy()[rows] == truth.columns[columns]),
    }
