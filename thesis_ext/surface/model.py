"""A surface for arrays and tables, as a scikit-learn estimator."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, OutlierMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from thesis_ext._checks import fraction, usable_device, whole_number
from thesis_ext._distributed import World
from thesis_ext.io.atomic import StrPath
from thesis_ext.io.options import Keep, Markers, Missing, Names, as_fitted
from thesis_ext.projection import ManifoldProjection, Projection
from thesis_ext.surface import storage
from thesis_ext.surface.calibration import Calibration
from thesis_ext.surface.imputation import Committee
from thesis_ext.surface.inputs import Input
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.rows import blocks, same_layout
from thesis_ext.surface.scaling import Array, Scale, ScaledRows, Scaling, Summary, flat_float, resolve_scale
from thesis_ext.surface.training import fit_surface

_MOST_HIDDEN_UNITS, _MOST_WEIGHTS = 2**16, 2**29
_MOST_HELD_OUT = 1000


class SurfaceModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns a low-dimensional surface through rows that may have gaps, then projects, imputes and flags rows.

    X is an array of shape (rows, ...), which may be memory-mapped, or a DataFrame; NaN marks a missing cell. Answers
    come in X's form and units. A DataFrame, of pandas or polars, is read by the rules of `read_table`: its measurements
    are modelled and later found by name, in any order, and its other columns pass through. A row's answer does not
    depend on the other rows.

    Args:
        latent_dim: The surface's dimension, below the number of columns. By default half of them, at most 10.
        hidden_sizes: The widths of the decoder's hidden layers.
        epochs: See `fit_surface`, as for `batch_size`, `learning_rate`, `progress` and `distributed`.
        activation: "sigmoid", "tanh", "relu", "silu" or "gelu".
        scale: "standard" gives each column mean 0 and variance 1, "range" maps all of them together onto [0, 1], and
            "none" keeps the units. "auto" is "none" for data within [0, 1], "range" for uint8, and else "standard".
        output: The decoder's last activation, "sigmoid" or "linear". "auto" is a sigmoid if the scaled data are within
            [0, 1].
        false_alarm_rate: The share of normal rows that `predict` flags. A tenth of the rows, up to 1,000, are held out
            of training to set the threshold.
        missing, keep, numeric: For a DataFrame, as for `read_table`.
        random_state: A seed, a `RandomState`, or None.
        device: Where to train, and to project afterwards.

    Attributes:
        layer_: The `ManifoldProjection`, on flat float32 rows in scaled units. Move it to a GPU to project there.
        latent_dim_, activation_, scale_, output_: The settings as resolved.
        columns_: The names of the modelled columns, or None after fitting an array.
        markers_: The words and sentinel values that meant "no value" in each column. Later frames have no others.
        distance_: The mean distance of the held-out rows from the surface, in scaled units.
        offset_: The score below which a row is flagged.
    """

    layer_: ManifoldProjection
    calibration_: Calibration
    latent_dim_: int
    distance_: float
    scaling_: Scaling
    row_shape_: tuple[int, ...]
    columns_: list[str] | None
    markers_: Markers

    def __init__(
        self,
        latent_dim: int | None = None,
        hidden_sizes: Sequence[int] = (300, 700),
        epochs: int = 15,
        *,
        activation: str = "silu",
        scale: Scale = "auto",
        output: Literal["auto", "sigmoid", "linear"] = "auto",
        false_alarm_rate: float = 0.05,
        missing: Missing = None,
        keep: Keep = None,
        numeric: Names = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        random_state: Any = 0,
        device: str = "cpu",
        progress: bool = True,
        distributed: bool = False,
    ) -> None:
        self.latent_dim = latent_dim
        self.hidden_sizes = hidden_sizes
        self.epochs = epochs
        self.activation = activation
        self.scale = scale
        self.output = output
        self.false_alarm_rate = false_alarm_rate
        self.missing = missing
        self.keep = keep
        self.numeric = numeric
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.random_state = random_state
        self.device = device
        self.progress = progress
        self.distributed = distributed

    def fit(self, X: Any, y: object = None) -> Self:
        """Learn the surface. Raises `ValueError` for an infinity, an empty column, or too few rows or columns."""
        fitted = type(self)(**self.get_params())  # A fit that fails or is interrupted leaves this model as it was.
        data = Input.of(X, {"missing": self.missing, "keep": self.keep, "numeric": self.numeric})
        if data.frame is None and self.missing is not None:
            raise ValueError("missing is for DataFrames; in an array, write NaN for each gap")
        for message in data.reading.warnings:
            warnings.warn(message, stacklevel=2)
        with torch.inference_mode(False):
            fitted._fit(data)
        self.__dict__.update(vars(fitted))
        return self

    def _fit(self, data: Input) -> None:
        fraction("false_alarm_rate", self.false_alarm_rate)
        device = usable_device(self.device)
        world = World.of(self.distributed)
        summary = data.checked_summary(world)
        self._resolve(data, summary)
        self.markers_ = data.reading.markers
        seed = world.share(int(check_random_state(self.random_state).randint(2**31)))
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(data.values))
        held_out, kept = map(np.sort, np.split(order, [min(_MOST_HELD_OUT, math.ceil(len(order) / 10))]))
        self.layer_ = fit_surface(
            self._decoder(seed).to(device),
            ScaledRows(data.values, kept, self.scaling_),
            self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            seed=seed,
            progress=self.progress,
            distributed=self.distributed,
        ).requires_grad_(False)
        self.layer_.bounds = _box_around(self.layer_.anchors)
        rows = self.scaling_.forward(data.values[held_out])
        self.distance_ = float(self._solve(rows).distance.nanmean())
        self.calibration_ = Calibration.make(rows, self.scaling_.varies, self._measure, self.false_alarm_rate, rng)
        if self.scale_ != "standard":
            self._warn_of_narrow_columns(data, data.values[held_out], summary)

    def _warn_of_narrow_columns(self, data: Input, rows: Array, summary: Summary) -> None:
        """Unscaled, a column of tiny numbers counts for nothing in the fit, and its answers may be far off."""
        errors = np.nan_to_num(abs(flat_float(rows) - self._points(rows)))
        # The middle of a column's range is never wrong by more than half of it.
        lost = summary.varies & (errors.mean(0) > (summary.high - summary.low) / 2)
        if lost.any():
            warnings.warn(
                f"the surface misses these columns by more than they vary: {data.describe(lost)}; "
                "if their values are small, fit with scale='standard' (--scale standard)",
                stacklevel=4,
            )

    def _resolve(self, data: Input, summary: Summary) -> None:
        varying = int(summary.varies.sum())
        self.latent_dim_ = _default_latent_dim(varying) if self.latent_dim is None else self.latent_dim
        self.latent_dim_ = whole_number(
            f"latent_dim, with {varying:,} columns that vary,", self.latent_dim_, 1, varying - 1
        )
        self.scale_ = resolve_scale(self.scale, summary, data.values.dtype == np.uint8)
        bounded = self.scale_ == "range" or (self.scale_ == "none" and summary.within_unit_range)
        self.output_ = ("sigmoid" if bounded else "linear") if self.output == "auto" else self.output
        if self.output_ not in ("sigmoid", "linear"):
            raise ValueError(f"expected output to be 'auto', 'sigmoid' or 'linear', got {self.output!r}")
        if self.output_ == "sigmoid" and not bounded:
            raise ValueError(
                "output='sigmoid' reaches only [0, 1], and the scaled data do not lie there; use scale='range'"
            )
        self.scaling_ = Scaling.make(self.scale_, summary)
        self.row_shape_, self.columns_, self.activation_ = data.values.shape[1:], data.names, self.activation

    def _decoder(self, seed: int) -> torch.nn.Sequential:
        widths = self.hidden_sizes if isinstance(self.hidden_sizes, Iterable) else [self.hidden_sizes]
        hidden = [whole_number("each of hidden_sizes", width, 1, _MOST_HIDDEN_UNITS) for width in widths]
        sizes = [self.latent_dim_, *hidden, self.n_features_in_]
        if (weights := sum(inputs * outputs for inputs, outputs in pairwise(sizes))) > _MOST_WEIGHTS:
            raise ValueError(f"hidden_sizes {hidden} make {weights:,} weights, past the limit of {_MOST_WEIGHTS:,}")
        return make_decoder(sizes, self.activation, self.output_ == "sigmoid", seed)

    @property
    def n_features_in_(self) -> int:
        return math.prod(self.row_shape_)

    @property
    def feature_names_in_(self) -> Array:
        if self.columns_ is None:
            raise AttributeError("feature_names_in_ is set only by fitting a DataFrame")
        return np.array(self.columns_, dtype=object)

    @property
    def offset_(self) -> float:
        return self.calibration_.threshold

    @property
    def _n_features_out(self) -> int:
        return self.latent_dim_

    def transform(self, X: Any) -> Any:
        """The latents, (rows, latent_dim). A row with an infinity or with nothing observed gets NaN."""
        data = self._input(X)
        return self._by_block(data, lambda x: _array(self._solve(self.scaling_.forward(x)).latents), self.latent_dim_)

    def inverse_transform(self, X: Any) -> Array:
        """The points of the surface at the latents X, in the units and row shape of the training data."""
        check_is_fitted(self)
        latents = Input.of(X, {"keep": "all"})
        if latents.values.shape[1:] != (self.latent_dim_,):
            raise ValueError(f"expected latents of shape (rows, {self.latent_dim_}), got {latents.values.shape}")

        def decode(block: Array) -> Array:
            return self.scaling_.inverse(_array(self.layer_.decoder(self._tensor(block.astype(np.float32)))))

        return self._by_block(latents, decode, self.n_features_in_).reshape(-1, *self.row_shape_)

    def project(self, X: Any) -> Any:
        """The nearest points of the surface. A row with an infinity or with nothing observed gets NaN."""
        data = self._input(X)
        return data.replaced(self._by_block(data, self._points, data.width))

    def residuals(self, X: Any) -> Any:
        """X less its projection, in X's units and NaN where X is: which cells make a row odd."""
        data = self._input(X)
        return data.replaced(self._by_block(data, lambda x: flat_float(x) - self._points(x), data.width), alone=True)

    def impute(self, X: Any) -> Any:
        """X with its gaps filled, and its observed cells untouched. A row with nothing observed gets the means."""
        data = self._input(X)
        if data.values.dtype.kind != "f":  # Integers have no gaps, and a float may not hold them.
            return np.array(data.values)
        committee = Committee(self.layer_)

        def fill(x: Array) -> Array:
            values = flat_float(x)
            missing = np.isnan(values)
            if (rows := missing.any(1)).any():
                estimates = self.scaling_.inverse(_array(committee(self._tensor(self.scaling_.forward(x[rows])))))
                estimates = np.where(np.isnan(estimates), self.scaling_.mean, estimates)
                values[missing] = estimates[missing[rows]]
            return values

        return data.filled(self._by_block(data, fill, data.width))

    def score_samples(self, X: Any) -> Array:
        """Minus each row's root mean square residual, in scaled units: the lower, the odder.

        A row with no more observed cells than latent dimensions fits any surface, so it scores −inf, as does one with
        an infinity.
        """

        def score(x: Array) -> Array:
            return self.calibration_.scores(*self._measure(self.scaling_.forward(x)))[:, None]

        return self._by_block(self._input(X), score, 1, np.float64)[:, 0]

    def decision_function(self, X: Any) -> Array:
        """`score_samples` less the threshold: negative for the rows that `predict` flags."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """−1 for a row that is odd or cannot be judged, and 1 for a normal one."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def explain(self, X: Any) -> pd.DataFrame:
        """For each row its "score", whether it is "flagged", and the "column" with the largest scaled residual.

        The column is a name, or a position in the flat row; it is missing where the row cannot be judged.
        """

        def judge(x: Array) -> Array:
            scaled = self.scaling_.forward(x)
            result = self._solve(scaled)
            worst = np.nan_to_num(abs(scaled - _array(result.points))).argmax(1)
            return np.stack([self.calibration_.scores(*self._measure(scaled, result)), worst], axis=1)

        data = self._input(X)
        scores, worst = self._by_block(data, judge, 2, np.float64).T
        columns = np.array(data.names or range(data.width), dtype=object)[worst.astype(int)]
        columns[np.isinf(scores)] = None
        answers = {"score": scores, "flagged": scores < self.offset_, "column": columns}
        return data.answer(pd.DataFrame(answers, index=None if data.frame is None else data.frame.index))

    def save(self, path: StrPath) -> None:
        """Write the fitted model as safetensors with plain settings, whole or not at all."""
        check_is_fitted(self)
        storage.save(self, path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a model that `save` wrote, onto the CPU. Raises `ValueError` for any other file."""
        return storage.load(cls, path)

    def get_feature_names_out(self, input_features: Sequence[str] | None = None) -> Array:
        """The names of `transform`'s columns. `input_features` may include columns that pass through."""
        if input_features is not None and (columns := getattr(self, "columns_", None)):
            input_features = [name for name in input_features if name in columns]
        return super().get_feature_names_out(input_features)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _input(self, X: Any) -> Input:
        check_is_fitted(self)
        data = Input.of(X, as_fitted(self.columns_, self.markers_, "all"))
        if data.width != self.n_features_in_:
            raise ValueError(
                f"X has {data.width} features, but SurfaceModel is expecting {self.n_features_in_} features as input"
            )
        if not same_layout(data.values.shape[1:], self.row_shape_):
            raise ValueError(f"expected rows of shape {self.row_shape_}, as in training, got {data.values.shape[1:]}")
        return data

    def _by_block(self, data: Input, function: Callable[[Array], Array], width: int, dtype: Any = None) -> Array:
        answers = np.empty((len(data.values), width), dtype or data.dtype)
        with torch.no_grad():
            for block in blocks(len(answers), self.n_features_in_):
                answers[block] = function(data.values[block])
        return answers

    def _tensor(self, rows: Array) -> torch.Tensor:
        return torch.from_numpy(rows).to(next(self.layer_.parameters()).device)

    def _solve(self, scaled: Array) -> Projection:
        return self.layer_.solve(self._tensor(scaled))

    def _points(self, x: Array) -> Array:
        return self.scaling_.inverse(_array(self._solve(self.scaling_.forward(x)).points))

    def _measure(self, scaled: Array, result: Projection | None = None) -> tuple[Array, Array]:
        spare = (~np.isnan(scaled) & self.scaling_.varies).sum(1) - self.latent_dim_
        return _array((result or self._solve(scaled)).distance) / np.sqrt(np.where(spare > 0, spare, np.nan)), spare


def _default_latent_dim(columns: int) -> int:
    """Half the columns, which leaves the other half to judge a row by, and at most 10."""
    return min(10, columns // 2)


def _box_around(latents: torch.Tensor | None) -> tuple[list[float], list[float]]:
    """Bounds that end the surface a little past the data: beyond, it is guesswork that would explain odd rows away."""
    assert latents is not None
    low, high = latents.aminmax(dim=0)
    return (low - (high - low) / 4).tolist(), (high + (high - low) / 4).tolist()


def _array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy()
