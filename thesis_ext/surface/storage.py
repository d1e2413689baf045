"""A fitted `SurfaceModel` in a model file."""

from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from thesis_ext.io.atomic import StrPath
from thesis_ext.io.model_file import load_model, save_model
from thesis_ext.projection import ManifoldProjection
from thesis_ext.surface.calibration import Calibration
from thesis_ext.surface.network import make_decoder
from thesis_ext.surface.scaling import Scaling

if TYPE_CHECKING:
    from thesis_ext.surface.model import SurfaceModel

Model = TypeVar("Model", bound="SurfaceModel")
_KIND = "surface model"
_RESOLVED = ("latent_dim_", "activation_", "scale_", "output_", "distance_")


def save(model: "SurfaceModel", path: StrPath) -> None:
    tensors = {f"layer.{name}": tensor for name, tensor in model.layer_.state_dict().items()}
    for prefix, part in (("scaling", model.scaling_), ("calibration", model.calibration_)):
        tensors |= {f"{prefix}.{name}": torch.tensor(array) for name, array in vars(part).items()}
    # Where the model was trained says nothing about where it will be used.
    parameters = {name: value for name, value in model.get_params().items() if name not in ("device", "distributed")}
    if not isinstance(model.random_state, Integral):
        parameters["random_state"] = None
    settings = {
        "parameters": {name: np.asarray(value).tolist() for name, value in parameters.items()},
        "resolved": {name: getattr(model, name) for name in _RESOLVED},
        "row_shape": model.row_shape_,
        "columns": model.columns_,
        "gap_rules": model.gap_rules_,
        "layer": {"seed": model.layer_.seed, "prior": model.layer_.prior, "bounds": model.layer_.bounds},
    }
    save_model(path, _KIND, tensors, settings)


def load(cls: type[Model], path: StrPath) -> Model:
    tensors, settings = load_model(path, _KIND)
    try:
        return _rebuild(cls, tensors, settings)
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its tensors and settings do not agree") from error


def _rebuild(cls: type[Model], tensors: dict[str, Tensor], settings: dict[str, Any]) -> Model:
    def part(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    model = cls(**settings["parameters"])
    if isinstance(model.hidden_sizes, list):
        model.hidden_sizes = tuple(model.hidden_sizes)
    for name in _RESOLVED:
        setattr(model, name, settings["resolved"][name])
    model.row_shape_, model.columns_ = tuple(settings["row_shape"]), settings["columns"]
    model.gap_rules_ = settings.get("gap_rules", {})
    model.scaling_ = Scaling(**{name: tensor.numpy() for name, tensor in part("scaling.").items()})
    model.calibration_ = Calibration(**{name: tensor.numpy() for name, tensor in part("calibration.").items()})

    # The widths come from the weights: the parameters may have been changed since the fit.
    weights = part("layer.decoder.")
    hidden = [len(weights[f"{index}.weight"]) for index in range(0, len(weights) - 2, 2)]
    sizes = [model.latent_dim_, *hidden, model.n_features_in_]
    decoder = make_decoder(sizes, model.activation_, model.output_ == "sigmoid")
    decoder.load_state_dict(weights)
    layer = ManifoldProjection(decoder, model.latent_dim_, anchors=tensors["layer.anchors"], **settings["layer"])
    model.layer_ = layer.requires_grad_(False)
    if {array.shape for array in vars(model.scaling_).values()} != {(model.n_features_in_,)}:
        raise ValueError("the scaling has another width than the rows")
    if model.calibration_.spare.shape != model.calibration_.limits.shape:
        raise ValueError("the calibration is incomplete")
    return model
