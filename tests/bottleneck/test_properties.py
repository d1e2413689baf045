import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, make_problem

widths = st.integers(1, 35)
sizes = st.tuples(st.integers(1, 15), st.integers(1, 30), widths, widths, widths, widths, widths, st.integers(0, 20))


@given(sizes, st.booleans(), st.floats(0, 10))
def test_any_sizes_match_the_reference(sizes, ragged, beta):
    problem = make_problem(*sizes, ragged=ragged)
    problem.inputs["beta"] = beta
    assert_matches_reference(problem, tolerance=1e-4)


@given(sizes, st.integers(0, 40), st.integers(0, 30))
def test_any_cut_of_a_stream_matches_the_reference(sizes, samples, cut):
    problem = make_problem(*sizes)
    first = problem.predict(slice(cut), samples=samples)
    second = problem.predict(slice(cut, None), samples=samples, state=first.state)
    whole = problem.to(torch.float64).predict(samples=samples)
    streamed = {"mean": torch.cat([first.mean, second.mean], 1), "std": torch.cat([first.std, second.std], 1)}
    assert_agree(streamed, {"mean": whole.mean, "std": whole.std}, 1e-4)
