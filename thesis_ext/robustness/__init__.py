"""Adversarial accuracy of a layer and a classifier, under attacks that see the layer."""

from thesis_ext.robustness.attacks import ATTACKS
from thesis_ext.robustness.evaluation import evaluate
from thesis_ext.robustness.report import Accuracy, Evaluation

__all__ = ["ATTACKS", "Accuracy", "Evaluation", "evaluate"]
