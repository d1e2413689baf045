"""Each command from start to exit, as a shell would run it."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import thesis_ext as tx


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("commands"), load_digits().data / 16
    np.save(folder / "digits.npy", digits)
    tx.SurfaceModel(epochs=1).fit(digits).save(folder / "digits.model")
    days = np.arange(1000)
    sales = 100 + 10 * np.sin(days * 2 * np.pi / 7) + np.random.default_rng(0).normal(0, 2, len(days))
    pd.DataFrame({"date": pd.date_range("2020", periods=len(days)), "sales": sales}).to_csv(folder / "1000-days.csv")
    return folder


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--help", "reproduce"),
        ("info", "PyTorch"),
        ("demo", "demo.png"),
        ("fit digits.npy -o model", "Fitted"),
        ("project digits.model digits.npy -o points.npy", "1,797 rows"),
        ("forecast 1000-days.csv --target sales --horizon 7 -o forecast", "ridge"),
    ],
    ids=lambda text: text.split()[0],
)
def test_command(measure, folder, command, expected):
    def run():
        return subprocess.check_output([sys.executable, "-m", "thesis_ext", *command.split()], cwd=folder, text=True)

    def check(output):
        assert expected in output

    measure(
        f"Commands: `{command}`",
        "thesis-ext",
        run,
        check,
        once=command.startswith(("demo", "fit", "forecast")),
        memory=False,
    )
