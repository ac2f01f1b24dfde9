import pytest
import torch

from benchmarks.harness import Settings, sizes


def settings(seed, cases):
    return Settings(torch.device("cpu"), torch.float32, seed, cases)


@pytest.mark.parametrize("seed", range(5))
def test_nine_cases_reach_every_option(seed):
    nine = settings(seed, 9)
    convolutions = [sizes.draw_convolution(draw) for draw in sizes.draws(nine)]
    seen = {name: {case[name] for case in convolutions} for name in convolutions[0]}
    assert {3, 2048} <= seen["channels"]
    assert (seen["kernel"], seen["stride"]) == ({3, 5}, {1, 2})
    assert seen["channels_last"] == {False, True}
    assert any(case["groups"] == 1 for case in convolutions)
    assert any(1 < case["groups"] < case["channels"] for case in convolutions)
    assert any(case["groups"] == case["channels"] for case in convolutions)

    attentions = [sizes.draw_attention(draw, nine) for draw in sizes.draws(nine)]
    assert {options["head_size"] for _, _, options in attentions} == set(sizes.HEAD_SIZES)
    assert {len(levels) for _, levels, _ in attentions} == {1, 2, 3, 4, 5}


@pytest.mark.parametrize("seed", range(5))
def test_four_cases_run_from_small_to_large(seed):
    values = [draw.between(1, 10_000) for draw in sizes.draws(settings(seed, 4))]
    assert sorted(len(str(int(value))) for value in values) == [1, 2, 3, 4]
