"""Real tables with cells hidden or rows made odd, and scikit-learn's answers to both."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import ExtraTreesRegressor, IsolationForest
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer, KNNImputer
from sklearn.neighbors import LocalOutlierFactor, NearestNeighbors
from sklearn.preprocessing import scale

GAP_TABLES = ("penguins", "titanic", "diamonds", "mpg", "planets", "sonar", "glass")
ODD_TABLES = ("penguins", "diamonds", "mpg", "mammography", "breast-cancer-wisconsin", "ionosphere", "new-thyroid")
#: No setting of the fit or the fills was chosen by its results on these.
UNTUNED_TABLES = ("wine", "iris", "diabetes", "breast_cancer")
_ODD_CLASSES = {  # The normal class, and the share of the others.
    "mammography": ("'-1'", 0.05),
    "breast-cancer-wisconsin": (2, 0.05),
    "ionosphere": ("g", 0.1),
    "new-thyroid": (1, 0.1),
}
_UNUSED = {
    "titanic": ["class", "who", "adult_male", "deck", "embark_town", "alive", "alone"],
    "mpg": ["name"],
    "sonar": ["Class"],
    "glass": ["RI", "Type"],
}


def complete_rows(folder: Path, name: str, rng, most=2000) -> pd.DataFrame:
    if name in UNTUNED_TABLES:
        return getattr(datasets, f"load_{name}")(as_frame=True).data
    header = None if name in _ODD_CLASSES else 0
    table = pd.read_csv(next(folder.glob(f"{name}.csv*")), header=header, na_values="?")
    table = table.drop(columns=_UNUSED.get(name, [])).dropna().rename(columns=str)
    table = table / 100 if name == "glass" else table
    table = table.astype(dict.fromkeys(table.select_dtypes("number"), float))
    return table.iloc[rng.permutation(len(table))[:most]].reset_index(drop=True)


def with_gaps(table, rng):
    return table.mask(rng.random(table.shape) < 0.2)


def standardised_rmse(table, gappy, filled):
    """Over the hidden numbers, each in its column's deviations. Fills of whole-number columns are rounded."""
    truth = table.select_dtypes("number")
    fills = filled[truth.columns].astype(float)
    fills = fills.round(dict.fromkeys(truth.columns[(truth % 1 == 0).all()], 0))
    errors = ((fills - truth) / truth.std()).to_numpy()[gappy[truth.columns].isna().to_numpy()]
    return float(np.sqrt(np.mean(errors**2)))


def with_odd_rows(folder, name, rng):
    """A table, which of its rows are odd, and the column of each tenfold typo if that is what makes them so."""
    if name in _ODD_CLASSES:
        table, (normal, share) = complete_rows(folder, name, rng, None), _ODD_CLASSES[name]
        is_normal = table.pop(table.columns[-1]) == normal
        usual = table[is_normal][: round(2000 * (1 - share))]
        table = pd.concat([usual, table[~is_normal][: round(len(usual) * share / (1 - share))]], ignore_index=True)
        return table, np.arange(len(table)) >= len(usual), None
    table = complete_rows(folder, name, rng)
    odd = np.arange(len(table)) < round(0.03 * len(table))
    columns = rng.choice(table.select_dtypes("number").columns, odd.sum())
    for row, column in enumerate(columns):
        table.loc[row, column] *= 10
    return table, odd, columns


def _standardised(imputer):
    """The peers get the categories too, as indicators."""

    def impute(gappy, seed):
        numbers = gappy.select_dtypes("number")
        labels = [pd.get_dummies(c, dtype=float).mask(c.isna(), axis=0) for n, c in gappy.items() if n not in numbers]
        x = pd.concat([(numbers - numbers.mean()) / numbers.std(), *labels], axis=1).to_numpy()
        filled = imputer(seed).fit_transform(x)[:, : numbers.shape[1]]
        return pd.DataFrame(filled, columns=numbers.columns) * numbers.std() + numbers.mean()

    return impute


def _forest(seed):
    return IterativeImputer(ExtraTreesRegressor(30, min_samples_leaf=2, random_state=seed), max_iter=5)


FOREST = "IterativeImputer with extra trees"
IMPUTERS = {
    FOREST: _standardised(_forest),
    "KNNImputer": _standardised(lambda seed: KNNImputer()),
    "IterativeImputer": _standardised(lambda seed: IterativeImputer(random_state=seed)),
}


def _on_numbers(detector):
    return lambda table, seed: detector(scale(table.select_dtypes("number")), seed)


#: Each gives the fitted rows' scores: the lower, the odder.
DETECTORS = {
    "IsolationForest": _on_numbers(lambda x, seed: IsolationForest(random_state=seed).fit(x).score_samples(x)),
    "distance to the fifth neighbour": _on_numbers(lambda x, _: -NearestNeighbors().fit(x).kneighbors()[0][:, -1]),
    "LocalOutlierFactor": _on_numbers(lambda x, _: LocalOutlierFactor().fit(x).negative_outlier_factor_),
}
