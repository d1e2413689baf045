"""The layer, unchanged, inside other people's attacks. Its exact robustness is known, so they must reach that."""

import copy

import foolbox
import numpy as np
import pytest
import torch
from art.attacks.evasion import AutoProjectedGradientDescent, ProjectedGradientDescent
from art.estimators.classification import PyTorchClassifier
from torch import nn

EPSILON = 0.2


@pytest.fixture
def model(flat):
    return copy.deepcopy(nn.Sequential(flat.layer, flat.classifier)).eval()


def assert_nearly_exact(flat, model, inputs):
    survived, radius = model(inputs).argmax(1) == flat.y, flat.radius("inf")
    assert (inputs - flat.x).abs().max() <= EPSILON + 1e-6
    assert survived[radius > EPSILON].all()
    assert survived[radius < EPSILON].sum() <= 2 < (radius < EPSILON).sum() / 5


def test_foolbox(flat, model):
    attack = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=0.25, random_start=False)
    _, inputs, _ = attack(foolbox.PyTorchModel(model, (-9, 9), "cpu"), flat.x, flat.y, epsilons=EPSILON)
    assert_nearly_exact(flat, model, inputs)


@pytest.mark.parametrize("attack", [ProjectedGradientDescent, AutoProjectedGradientDescent])
def test_art(flat, model, attack):
    np.random.seed(0)
    estimator = PyTorchClassifier(model, nn.CrossEntropyLoss(), (16,), 3, device_type="cpu")
    attack = attack(estimator, eps=EPSILON, eps_step=EPSILON / 2, max_iter=10, batch_size=60, verbose=False)
    assert_nearly_exact(flat, model, torch.from_numpy(attack.generate(flat.x.numpy(), flat.y.numpy())))
