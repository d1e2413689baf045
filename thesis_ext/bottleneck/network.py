"""The network that serves as both encoder and decoder."""

from torch import Tensor, nn
from torch.nn import functional as F

MIN_STD = 1e-4


class GaussianLSTM(nn.Module):
    """An LSTM and a two-layer head that give a diagonal Gaussian at every step."""

    def __init__(self, input_size: int, hidden_size: int, head_size: int, output_size: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.head = nn.Sequential(nn.Linear(hidden_size, head_size), nn.ReLU(), nn.Linear(head_size, 2 * output_size))

    def forward(
        self, inputs: Tensor, state: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Map (batch, steps, inputs) to a mean and standard deviation, (batch, steps, outputs), and the last h, c."""
        hidden, last = self.lstm(inputs, state)
        mean, raw_std = self.head(hidden).to(inputs.dtype).chunk(2, dim=-1)
        return mean, F.softplus(raw_std) + MIN_STD, last
