"""A surface for arrays and tables, as a scikit-learn estimator."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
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
from thesis_ext.projection import Huber, ManifoldProjection, Projection
from thesis_ext.surface import storage
from thesis_ext.surface.anchors import box_around, synthetic_anchors
from thesis_ext.surface.calibration import Calibration
from thesis_ext.surface.categories import Categories, find_categories
from thesis_ext.surface.descent import reject_fit
from thesis_ext.surface.inference import ByPosterior, ByProjection
from thesis_ext.surface.inputs import Input
from thesis_ext.surface.likelihood import Normals, fit_mixture
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.rows import blocks, same_layout
from thesis_ext.surface.scaling import Array, Scale, ScaledRows, Scaling, Summary, flat_float, resolve_scale
from thesis_ext.surface.training import fit_surface
from thesis_ext.surface.validation import hidden_cell_errors, is_no_better

_MOST_HIDDEN_UNITS, _MOST_WEIGHTS = 2**16, 2**29
_MOST_HELD_OUT = 1000
_TABLE_ANCHORS = 1024
_MEMBERS = 16  # Projections behind the fill of an image.
_TABLE_LOSS = Huber(0.5)
_PATCH_ERROR = 0.1  # The noise is measured from flat patches, from which the surface curves away by up to about this.


class SurfaceModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OutlierMixin, BaseEstimator):  # type: ignore[misc]
    """Learns a low-dimensional surface through rows that may have gaps, then projects, imputes and flags rows.

    X is an array of shape (rows, ...), which may be memory-mapped, or a DataFrame; NaN marks a missing cell. Answers
    come in X's form and units, and a row's answer does not depend on the other rows.

    A DataFrame, of pandas or polars, is read by the rules of `read_table`. Its numeric columns are modelled, and later
    found by name in any order. So is a column of text, booleans or categories if 2 to 12 of its levels have five rows
    each and cover half of its values. A rare or new level is kept and tells the model nothing, and new rows may lack
    such a column. Other columns pass through. A constant column is answered with its constant, and a change in it
    counts towards the score.

    Standardised data are fitted as a table, by maximum likelihood: latents are N(0, I), the noise is Student-t, and
    the surface is approximated by a mixture of 256 factor analysers, in which gaps are integrated out exactly. A
    column that is never negative and has a skewness above 2 is modelled as log(1 + x / mean). A gross outlier, which
    lies beyond the central 90% of its column by three times that part's width, counts as a gap everywhere but in
    scores and projections.

    Data with any other `scale` are fitted as images, by `fit_surface`, and are filled and scored by projection.

    Args:
        latent_dim: The surface's dimension, below the number of columns. By default half of them, at most 10, for
            images. A table gets half of them or 2 log₁₀ rows, whichever is more, and at most 16 and √rows / 2; its
            prior shrinks the axes that it does not need. Set it to get a few coordinates from `transform`.
        hidden_sizes: The widths of the decoder's hidden layers. By default (128, 128), or (300, 700) for images.
        epochs: See `fit_surface`, as for `batch_size`, `learning_rate`, `progress` and `distributed`. By default 15
            for images; a table gets up to 4 √cells steps, of 128 to 256 rows at a peak rate of 0.015.
        activation: "sigmoid", "tanh", "relu", "silu" or "gelu".
        scale: "standard" gives each column mean 0 and variance 1, "range" maps all of them together onto [0, 1], and
            "none" keeps the units. "auto" is "standard" except for images: "none" within [0, 1], or "range" for uint8.
            Images are arrays whose rows have several axes, or at least 64 cells that share at most 256 values. Pass
            "range" for images stored as floats from 0 to 255: standardising would magnify the rarely used pixels.
        output: The decoder's last activation, "sigmoid" or "linear". "auto" is a sigmoid if the scaled data are within
            [0, 1].
        false_alarm_rate: The share of normal rows that `predict` flags. A tenth of the rows, up to 1,000, are held out
            of training to set the threshold.
        missing: More words and numbers that mean "no value" in a DataFrame, as for `read_table`.
        keep: Numbers in a DataFrame that are data although they look like a sentinel value.
        numeric: Columns of a DataFrame that are measurements although they look like identifiers or times.
        random_state: A seed, a `RandomState`, or None. The same seed and number of threads give the same model.
        device: Where to train, and to project afterwards.

    Attributes:
        layer_: The `ManifoldProjection`, on flat float32 rows in scaled units. Move it to a GPU to project there.
            Its bounds end the surface a little beyond the training data.
        latent_dim_: That setting as resolved; likewise `activation_`, `scale_` and `output_`.
        columns_: The names of the modelled columns, or None after fitting an array.
        markers_: The words and sentinel values that meant "no value" in each column. Later frames have no others.
        categories_: The levels of each categorical column that is modelled.
        errors_: For each column, the "error" of `impute` on hidden cells of the held-out rows, and the "baseline" error
            of its mean or commonest level: a root mean square, or a share of wrong levels. None in a file of format 1.
        mixture_: The distribution of a table's scaled rows, or None.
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
    categories_: Categories
    mixture_: Mixture | None
    hidden_errors_: Array | None
    _members: int

    def __init__(
        self,
        latent_dim: int | None = None,
        hidden_sizes: Sequence[int] | None = None,
        epochs: int | None = None,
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
        """Learn the surface.

        Raises `ValueError` for an infinity, an empty column, too few rows or columns, or a fit that is no better than
        the columns' means. If `epochs` is given, the last is only a warning. A fit must beat the means on hidden cells
        of the held-out rows, in one column or on average, by 2% and by more than chance would. With fewer than 20
        held-out rows this is not checked.
        """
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
        categories = {} if data.frame is None else find_categories(data.frame, data.reading)
        self._resolve(data, data.checked_summary(categories, world), categories)
        table = data.table(self.categories_)
        seed = world.share(int(check_random_state(self.random_state).randint(2**31)))
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(table))
        held_out, kept = map(np.sort, np.split(order, [min(_MOST_HELD_OUT, math.ceil(len(order) / 10))]))
        self._train(self._decoder(seed).to(device), ScaledRows(table, kept, self.scaling_), seed, world)

        # One gross outlier among a few held-out rows would set a threshold that the others pass.
        rows, inference = self.scaling_.without_outliers(table[held_out]), self._inference()
        with torch.no_grad():
            self.hidden_errors_ = hidden_cell_errors(rows, partial(self._filled, inference), self.scaling_, rng)
            if is_no_better(self.hidden_errors_, (~np.isnan(rows)).sum(0)):
                message = (
                    f"the fit is no better than the column means on {len(rows):,} rows held out of training. "
                    "Either the columns say nothing about each other, or the model needs more epochs"
                )
                reject_fit(message, self.epochs, stacklevel=3)
            self.distance_ = float(self._solve(rows).distance.nanmean().nan_to_num())
            varies = np.r_[self.scaling_.varies, np.zeros(len(self.categories_), bool)]
            self.calibration_ = Calibration.make(rows, varies, inference.measure, self.false_alarm_rate, rng)

    def _train(self, decoder: torch.nn.Sequential, rows: ScaledRows, seed: int, world: World) -> None:
        schedule: dict[str, Any] = {"batch_size": self.batch_size, "learning_rate": self.learning_rate, "seed": seed}
        if self._is_table:
            self.mixture_ = fit_mixture(decoder, rows, self.epochs, **schedule, world=world, progress=self.progress)
            latents = Normals(self.latent_dim_, seed).draw(_TABLE_ANCHORS).to(next(decoder.parameters()).device)
            self.layer_ = ManifoldProjection(decoder, loss=_TABLE_LOSS, anchors=latents, prior=1.0, seed=seed)
        else:
            self.mixture_ = None
            self.layer_ = fit_surface(
                decoder, rows, self.epochs, **schedule, progress=self.progress, distributed=self.distributed
            )
            assert self.layer_.anchors is not None
            latents, self.layer_.anchors = self.layer_.anchors, synthetic_anchors(self.layer_.anchors)
        self.layer_.requires_grad_(False).bounds = box_around(latents)

    @property
    def _is_table(self) -> bool:
        return self.scale_ == "standard"

    def _resolve(self, data: Input, summary: Summary, categories: Categories) -> None:
        self.scale_ = resolve_scale(self.scale, summary, data.values if data.frame is None else None)
        self.markers_, self.categories_ = data.reading.markers, categories if self._is_table else {}
        self.scaling_ = Scaling.make(self.scale_, data.values, summary, tuple(map(len, self.categories_.values())))
        varying = int(summary.varies.sum() + summary.varies.any() * len(self.categories_))
        if varying < 2:
            raise ValueError(f"expected at least 2 columns that vary, got {varying} of n_features={data.width}")
        dim = _default_dim(len(data.values), varying, self._is_table) if self.latent_dim is None else self.latent_dim
        self.latent_dim_ = whole_number(f"latent_dim, with {varying:,} columns that vary,", dim, 1, varying - 1)
        bounded = self.scale_ == "range" or (self.scale_ == "none" and summary.within_unit_range)
        self.output_ = ("sigmoid" if bounded else "linear") if self.output == "auto" else self.output
        if self.output_ not in ("sigmoid", "linear"):
            raise ValueError(f"expected output to be 'auto', 'sigmoid' or 'linear', got {self.output!r}")
        if self.output_ == "sigmoid" and not bounded:
            raise ValueError(
                "output='sigmoid' reaches only [0, 1], and the scaled data do not lie there; use scale='range'"
            )
        self.row_shape_, self.columns_, self.activation_ = data.values.shape[1:], data.names, self.activation
        self._members = _MEMBERS

    def _decoder(self, seed: int) -> torch.nn.Sequential:
        given = ((128, 128) if self._is_table else (300, 700)) if self.hidden_sizes is None else self.hidden_sizes
        widths = given if isinstance(given, Iterable) else [given]
        hidden = [whole_number("each of hidden_sizes", width, 1, _MOST_HIDDEN_UNITS) for width in widths]
        sizes = [self.latent_dim_, *hidden, len(self.scaling_.cell_columns)]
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
    def errors_(self) -> pd.DataFrame | None:
        if self.hidden_errors_ is None:
            return None
        names = [*(self.columns_ or range(self.n_features_in_)), *self.categories_]
        return pd.DataFrame(self.hidden_errors_, names, ["error", "baseline"])

    @property
    def offset_(self) -> float:
        return self.calibration_.threshold

    @property
    def _n_features_out(self) -> int:
        return self.latent_dim_

    def transform(self, X: Any) -> Any:
        """The latents, (rows, latent_dim). A row with an infinity or with nothing observed gets NaN."""
        data = self._input(X)
        return self._by_block(data, lambda x: _array(self._solve(x).latents), self.latent_dim_)

    def inverse_transform(self, X: Any) -> Array:
        """The points of the surface at the latents X, in the units and row shape of the training data."""
        check_is_fitted(self)
        latents = Input.of(X, {"keep": "all"})
        if latents.values.shape[1:] != (self.latent_dim_,):
            raise ValueError(f"expected latents of shape (rows, {self.latent_dim_}), got {latents.values.shape}")

        def decode(block: Array) -> Array:
            points = self.layer_.decoder(self._tensor(block[:, : self.latent_dim_].astype(np.float32)))
            return self.scaling_.inverse(_array(points))

        return self._by_block(latents, decode, self.n_features_in_).reshape(-1, *self.row_shape_)

    def project(self, X: Any) -> Any:
        """The nearest points of the surface. A row with an infinity or with nothing observed gets NaN.

        In a table, each cell is weighted by its inverse noise variance, under a Huber loss and the latents' prior.
        Categorical columns inform the answer, and are returned as they are.
        """
        data = self._input(X)
        return data.replaced(self._by_block(data, self._points, data.width))

    def residuals(self, X: Any) -> Any:
        """X less its projection, in X's units and NaN where X is: which cells make a row odd."""
        data = self._input(X)
        residuals = self._by_block(data, lambda x: flat_float(x)[:, : data.width] - self._points(x), data.width)
        return data.replaced(residuals, alone=True)

    def impute(self, X: Any) -> Any:
        """X with its gaps filled, and its observed cells untouched.

        A fill is the posterior mean in a table, and the mean of sixteen short projections in an image. It lies within
        its column's range in training. It is a whole number if all the values there were, and one of two values if
        there were only two. A categorical column gets its likeliest level, and an empty row gets typical values.
        """
        data = self._input(X)
        if data.values.dtype.kind != "f":  # Integers have no gaps, and a float may not hold them.
            return np.array(data.values)
        filled = self._by_block(data, partial(self._filled, self._inference()), self.scaling_.columns)
        return data.filled(filled, self.categories_)

    def score_samples(self, X: Any) -> Array:
        """A negative number for each row: the lower, the odder.

        A table's score comes from the row's likelihood, and an image's from its root mean square residual. Both are
        rescaled for the number of gaps, so that one threshold serves all rows. A row that holds an infinity or no
        numbers scores −inf, as does an image with no more observed pixels than `latent_dim_`.
        """
        data, measure = self._input(X), self._inference().measure
        return self._by_block(data, lambda x: self.calibration_.scores(measure(x))[:, None], 1, np.float64)[:, 0]

    def decision_function(self, X: Any) -> Array:
        """`score_samples` less the threshold: negative for the rows that `predict` flags."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: Any) -> Array:
        """−1 for a row that is odd or cannot be judged, and 1 for a normal one."""
        return np.where(self.decision_function(X) < 0, -1, 1)

    def explain(self, X: Any) -> pd.DataFrame:
        """For each row its "score", whether it is "flagged", and the "column" that is likeliest to be at fault.

        The column is a name, or a position in the flat row; it is missing where the row cannot be judged. In a table
        it is the column without which the row would be likeliest, and in an image the pixel with the largest residual.
        """

        def judge(x: Array) -> Array:
            oddness = inference.measure(x)
            return np.stack([self.calibration_.scores(oddness), oddness.suspects], axis=1)

        data, inference = self._input(X), self._inference()
        scores, worst = self._by_block(data, judge, 2, np.float64).T
        columns = np.array([*(data.names or range(data.width)), *self.categories_], dtype=object)[worst.astype(int)]
        columns[np.isinf(scores)] = None
        answers = {"score": scores, "flagged": scores < self.offset_, "column": columns}
        return data.answer(pd.DataFrame(answers, index=None if data.frame is None else data.frame.index))

    def save(self, path: StrPath) -> None:
        """Write the fitted model as safetensors with plain settings, whole or not at all."""
        check_is_fitted(self)
        storage.save(self, path)

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a model that `save` wrote, onto the CPU. Raises `ValueError` for any other file, or a damaged one.

        Files of release 0.1.0 have no checksum, so they are checked only for finite weights and sizes that agree.
        """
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
        table, answers = data.table(self.categories_), np.empty((len(data.values), width), dtype or data.dtype)
        with torch.no_grad():
            for block in blocks(len(answers), self.n_features_in_):
                answers[block] = function(table[block])
        return answers

    def _inference(self) -> ByPosterior | ByProjection:
        if self.mixture_ is None:
            return ByProjection(self.layer_, self.scaling_, self._members)
        return ByPosterior(self.mixture_, self.scaling_, next(self.layer_.parameters()).device)

    def _filled(self, inference: ByPosterior | ByProjection, x: Array) -> Array:
        values = flat_float(x)
        missing = np.isnan(values)
        if (rows := missing.any(1)).any():
            values[missing] = self.scaling_.fills(inference.estimates(values[rows]))[missing[rows]]
        return values

    def _tensor(self, rows: Array) -> torch.Tensor:
        return torch.from_numpy(rows).to(next(self.layer_.parameters()).device)

    def _solve(self, x: Array) -> Projection:
        """In a table, each cell counts by the inverse of its column's usual noise variance."""
        scaled = self._tensor(self.scaling_.forward(x))
        if self.mixture_ is None:
            return self.layer_.solve(scaled)
        variances = self.mixture_.deviations.median(0).values.square() + _PATCH_ERROR**2
        return self.layer_.solve(scaled, weight=1 / variances.to(scaled))

    def _points(self, x: Array) -> Array:
        return self.scaling_.inverse(_array(self._solve(x).points))


def _default_dim(rows: int, columns: int, is_table: bool) -> int:
    """A table's prior shrinks the axes that it does not need, so it gets as many as its rows can teach."""
    if not is_table:
        return min(10, columns // 2)  # The other half judge a row.
    return min(16, math.ceil(math.sqrt(rows) / 2), columns - 1, max(columns // 2, int(2 * math.log10(rows))))


def _array(tensor: torch.Tensor) -> Array:
    return tensor.cpu().numpy()
