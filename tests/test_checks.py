"""The checks of arguments that the features share."""

import numpy as np
import pytest
import torch

from thesis_ext._checks import non_negative, usable_device, whole_number


@pytest.mark.parametrize("value", [1, 5, np.int8(3), np.uint64(3)])
def test_a_whole_number_comes_back_as_an_int(value):
    checked = whole_number("size", value, 1, 5)
    assert type(checked) is int and checked == value


@pytest.mark.parametrize("value", [0, 6, True, np.True_, 3.0, np.float32(3), "3", None])
def test_anything_else_is_refused_by_name(value):
    with pytest.raises(ValueError, match="expected size to be a whole number from 1 to 5, got"):
        whole_number("size", value, 1, 5)


def test_a_whole_number_need_not_have_an_upper_limit():
    assert whole_number("size", 2**80, 0) == 2**80
    with pytest.raises(ValueError, match="of at least 0, got -1"):
        whole_number("size", -1, 0)


@pytest.mark.parametrize("value", [0, 2.5, np.float32(0.5)])
def test_a_non_negative_number_comes_back_as_a_float(value):
    checked = non_negative("rate", value)
    assert type(checked) is float and checked == value


@pytest.mark.parametrize("value", [-1e-9, np.inf, np.nan, True, "1", None])
def test_a_negative_or_infinite_number_is_refused_by_name(value):
    with pytest.raises(ValueError, match="expected rate to be a finite number of at least 0, got"):
        non_negative("rate", value)


@pytest.mark.parametrize("name", ["cpu", " CPU", "cpu:0", torch.device("cpu")])
def test_the_cpu_under_any_spelling(name):
    assert usable_device(name) == torch.device("cpu")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:256", "cuda:-1", "meta"])
def test_other_devices_are_refused_by_name(name):
    with pytest.raises(ValueError, match=name):
        usable_device(name)
