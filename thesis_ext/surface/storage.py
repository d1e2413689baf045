"""A fitted `SurfaceModel` in a model file."""

from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from thesis_ext._checks import whole_number
from thesis_ext.io.atomic import StrPath
from thesis_ext.io.model_file import restore_model, save_model
from thesis_ext.io.options import as_fitted, as_saved
from thesis_ext.projection import Huber, ManifoldProjection
from thesis_ext.surface.calibration import Calibration
from thesis_ext.surface.mixture import Mixture
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.scaling import NO_LIMIT, Array, Scaling

if TYPE_CHECKING:
    from thesis_ext.surface.model import SurfaceModel

Model = TypeVar("Model", bound="SurfaceModel")
_KIND = "surface model"
_MEMBERS_OF_FORMAT_1 = 8
_RESOLVED = ("latent_dim_", "activation_", "scale_", "output_", "distance_")


def save(model: "SurfaceModel", path: StrPath) -> None:
    tensors = {f"layer.{name}": tensor for name, tensor in model.layer_.state_dict().items()}
    for prefix, part in (("scaling", model.scaling_), ("calibration", model.calibration_)):
        tensors |= {f"{prefix}.{name}": torch.tensor(array) for name, array in vars(part).items() if name != "levels"}
    if model.mixture_ is not None:
        tensors |= {f"mixture.{name}": tensor for name, tensor in vars(model.mixture_).items()}
    # Where the model was trained says nothing about where it will be used.
    parameters = {name: value for name, value in model.get_params().items() if name not in ("device", "distributed")}
    if not isinstance(model.random_state, Integral):
        parameters["random_state"] = None
    settings = {
        "parameters": as_saved(parameters),
        "resolved": {name: getattr(model, name) for name in _RESOLVED},
        "row_shape": model.row_shape_,
        "columns": model.columns_,
        "markers": model.markers_,
        "categories": list(model.categories_.items()),
        "members": model._members,
        "errors": as_saved(model.hidden_errors_),
        "huber": model.layer_.loss.delta if isinstance(model.layer_.loss, Huber) else None,
        "layer": {"seed": model.layer_.seed, "prior": model.layer_.prior, "bounds": model.layer_.bounds},
    }
    save_model(path, _KIND, tensors, settings)


def load(cls: type[Model], path: StrPath) -> Model:
    return restore_model(path, _KIND, partial(_rebuild, cls))


def _rebuild(cls: type[Model], tensors: dict[str, Tensor], settings: dict[str, Any]) -> Model:
    def part(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    model = cls(**settings["parameters"])
    if isinstance(model.hidden_sizes, list):
        model.hidden_sizes = tuple(model.hidden_sizes)
    for name in _RESOLVED:
        setattr(model, name, settings["resolved"][name])
    model.row_shape_ = tuple(whole_number("each size of a row", size, 1) for size in settings["row_shape"])
    model.columns_ = settings["columns"]
    model.markers_ = settings["markers"] if "markers" in settings else _markers_of_format_1(settings.get("gap_rules"))
    model.categories_ = dict(settings.get("categories", []))
    model.hidden_errors_ = None if settings.get("errors") is None else np.array(settings["errors"], np.float64)
    model._members = whole_number("members", settings.get("members", _MEMBERS_OF_FORMAT_1), 1)
    model.mixture_ = Mixture(**part("mixture.")) if part("mixture.") else None
    levels = tuple(map(len, model.categories_.values()))
    scaling = {name: tensor.numpy() for name, tensor in part("scaling.").items()}
    model.scaling_ = Scaling(**scaling, levels=levels) if "categories" in settings else _scaling_of_format_1(**scaling)
    model.calibration_ = Calibration(**{name: tensor.numpy() for name, tensor in part("calibration.").items()})

    # The widths come from the weights: the parameters may have been changed since the fit.
    weights = part("layer.decoder.")
    hidden = [len(weights[f"{index}.weight"]) for index in range(0, len(weights) - 2, 2)]
    sizes = [model.latent_dim_, *hidden, model.n_features_in_ + sum(levels)]
    if [weights[f"{2 * n}.weight"].shape[::-1] for n in range(len(sizes) - 1)] != list(pairwise(sizes)) or 0 in sizes:
        raise ValueError(f"its weights are not those of a decoder through the widths {sizes}")
    decoder = make_decoder(sizes, model.activation_, model.output_ == "sigmoid")
    decoder.load_state_dict(weights)
    loss = Huber(settings["huber"]) if settings.get("huber") else "l2"
    layer = ManifoldProjection(
        decoder, model.latent_dim_, loss=loss, anchors=tensors["layer.anchors"], **settings["layer"]
    )
    model.layer_ = layer.requires_grad_(False)
    _try_out(model)
    return model


def _markers_of_format_1(rules: dict[str, Any] | None) -> dict[str, list[Any]]:
    columns = rules["columns"] if rules else {}
    return {name: both for name, rule in columns.items() if rules and (both := [*rules["missing"], *rule["codes"]])}


def _scaling_of_format_1(offset: Array, unit: Array, mean: Array, varies: Array) -> Scaling:
    """It has no logarithms, gross outliers or categories, and allows any fill."""
    zeros, fences = np.zeros_like(unit), np.outer([-NO_LIMIT, NO_LIMIT], np.ones_like(unit))
    return Scaling(offset, unit, zeros, varies, zeros > 0, zeros > 0, mean, unit, fences[0], fences[1], fences)


def _try_out(model: "SurfaceModel") -> None:
    """Raise an error unless the parts fit together, and answer the mean of the training rows with finite numbers."""
    width, scaling, calibration = model.n_features_in_, model.scaling_, model.calibration_
    shapes = {array.shape for name, array in vars(scaling).items() if name not in ("fences", "levels")}
    if shapes != {(width,)} or scaling.fences.shape != (2, width) or (scaling.unit <= 0).any():
        raise ValueError("its scaling does not suit its rows")
    if calibration.spare.shape != calibration.limits.shape or calibration.limits.min() <= 0:
        raise ValueError("its calibration is incomplete")
    if model.columns_ is not None and len(as_fitted(model.columns_, model.markers_)["missing"]) != width:
        raise ValueError(f"it does not name {width:,} columns")
    if not np.isfinite(model.project(scaling.mean[None])).all() or np.isnan(model.score_samples(scaling.mean[None])):
        raise ValueError("its answers are not finite")
