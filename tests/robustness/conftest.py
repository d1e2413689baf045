from types import SimpleNamespace

import pytest
import torch
from torch import nn

import thesis_ext as tx


@pytest.fixture(scope="session")
def flat():
    """A plane in 16 dimensions and a linear classifier, for which every example's robustness is known exactly."""
    generator = torch.Generator().manual_seed(0)
    decoder, classifier = nn.Linear(2, 16), nn.Linear(16, 3)
    with torch.no_grad():
        for parameter in (decoder.weight, classifier.weight):
            parameter.copy_(torch.randn(parameter.shape, generator=generator))
        for parameter in (decoder.bias, classifier.bias):
            parameter.zero_()
        x = decoder(0.3 * torch.randn(60, 2, generator=generator)) + 0.05 * torch.randn(60, 16, generator=generator)
        weights = classifier.weight @ decoder.weight @ torch.linalg.pinv(decoder.weight)
    y = (x @ weights.T).argmax(1)
    normals = weights[y, None] - weights

    def radius(norm):
        sizes = normals.norm(p=2 if norm == 2 else 1, dim=2)
        return ((normals @ x[:, :, None])[..., 0] / sizes).nan_to_num(torch.inf).amin(1)

    return SimpleNamespace(layer=tx.ManifoldProjection(decoder), classifier=classifier, x=x, y=y, radius=radius)


@pytest.fixture(scope="session")
def digits():
    """A small surface and classifier trained on scikit-learn's 8 × 8 digits, and 40 images that they have not seen."""
    from sklearn.datasets import load_digits
    from sklearn.linear_model import LogisticRegression

    from thesis_ext.surface.network import make_decoder

    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
    layer = tx.fit_surface(make_decoder((5, 48, 64), "tanh", True), x[40:], 20, batch_size=128, learning_rate=0.02)
    fitted, classifier = LogisticRegression(max_iter=500).fit(x[40:], y[40:]), nn.Linear(64, 10)
    classifier.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return SimpleNamespace(layer=layer, classifier=classifier, x=x[:40], y=y[:40])
