import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.bottleneck.helpers import assert_agree, assert_matches_reference, make_problem, matmul_precision, states_of

widths = st.integers(1, 35)
sizes = st.tuples(st.integers(1, 15), st.integers(1, 30), widths, widths, widths, widths, widths, st.integers(0, 20))
kinds = st.fixed_dictionaries({"layers": st.integers(1, 3), "categorical": st.booleans()})


@given(sizes, kinds, st.booleans(), st.booleans(), st.floats(0, 10))
def test_any_sizes_match_the_reference(sizes, kind, ragged, state, beta):
    problem = make_problem(*sizes, ragged=ragged, state=state, **kind)
    problem.inputs["beta"] = beta
    assert_matches_reference(problem, tolerance=1e-4)


@given(sizes, kinds, st.integers(1, 29))
def test_any_cut_of_ragged_sequences_gives_the_whole_loss_and_state(sizes, kind, cut):
    batch, steps, *widths = sizes
    problem = make_problem(batch, steps + cut, *widths, **kind)
    mask = problem.inputs["mask"] = torch.arange(steps + cut) < torch.randint(steps + cut + 1, (batch, 1))
    first = problem.cut(slice(cut))()
    second = problem.cut(slice(cut, None))(state=first.state)
    whole = problem.to(torch.float64)()
    total = first.loss * mask[:, :cut].sum() + second.loss * mask[:, cut:].sum()
    assert_agree({"total": total} | states_of(second), {"total": whole.loss * mask.sum()} | states_of(whole), 1e-4)


@given(sizes, kinds, st.integers(0, 40), st.integers(0, 30))
def test_any_cut_of_a_stream_matches_the_reference(sizes, kind, samples, cut):
    problem = make_problem(*sizes, **kind)
    first = problem.predict(slice(cut), samples=samples)
    second = problem.predict(slice(cut, None), samples=samples, state=first.state)
    whole = problem.to(torch.float64).predict(samples=samples)
    streamed = {"mean": torch.cat([first.mean, second.mean], 1), "std": torch.cat([first.std, second.std], 1)}
    assert_agree(streamed, {"mean": whole.mean, "std": whole.std}, 1e-4)


@given(st.integers(1, 9), st.integers(1, 20), st.tuples(*[st.integers(25, 75)] * 5), kinds)
def test_any_sizes_keep_their_gradients_in_16_bits(batch, steps, widths, kind):
    problem = make_problem(batch, steps, *widths, ragged=True, **kind)
    expected = problem.results()
    with matmul_precision("high"):
        assert_agree(problem.results(), expected, 1e-3)
