"""Your own loop on CausalIB: name a digit while its rows arrive, at three values of β. The largest collapses."""

import thesis_ext as tx
from examples.models import digits, minimise
from examples.pictures import figure


def sequences(part):
    """Eight steps of eight pixels, scaled to [−2, 2], with the label at every step."""
    return 4 * part.images.view(-1, 8, 8) - 2, part.labels[:, None].expand(-1, 8)


def train(x, y, beta):
    ib = tx.CausalIB(input_size=8, target_size=10, likelihood="categorical")
    minimise(lambda rows: ib(x[rows], y[rows], beta=beta).loss, ib.parameters(), len(x), steps=300, batch=64)
    return ib


def main(picture):
    training, (x, y), found = *map(sequences, digits()), {}
    with figure(picture, (6.0, 2.4)) as canvas:
        axis = canvas.subplots()
        for beta in (0.003, 0.03, 1.0):
            ib = train(*training, beta)
            accuracy, kl = (ib.predict(x).mean.argmax(2) == y).float().mean(0), ib(x, y).kl.item()
            axis.plot(range(1, 9), accuracy.numpy(), "o-", label=f"β = {beta:g}: {kl:.1f} nats a step")
            found |= {f"accuracy, β = {beta:g}": accuracy[-1], f"KL, β = {beta:g}": kl}
        axis.set(xlabel="rows seen", ylabel="test accuracy", ylim=(0, 1))
        axis.legend()
    return found
