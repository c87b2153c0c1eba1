import pytest
import torch

import bench


def test_it_finds_the_pixels_that_each_target_reads(run):
    def model(images):
        return torch.stack([images[..., :4, :4], images[..., -4:, -4:]], 1).sum((2, 3, 4))

    maps = run("rise", bench.Problem(model, torch.ones(2, 3, 21, 28))).values.sum(1)
    (top, left), (bottom, right) = (divmod(int(each.argmax()), 28) for each in maps)
    assert top < 4 and left < 4 and bottom >= 17 and right >= 24


@pytest.mark.parametrize("keep", [0.5, 0.2])
def test_with_one_cell_it_meets_the_closed_form(run, keep):
    """A pixel is kept with the whole image: E[f | kept] − E[f] = (1 − keep) · (f(x) − f(b))."""
    reference = torch.tensor([1.0, 2.0]).view(2, 1, 1, 1).expand(2, 1, 3, 3)
    problem = bench.Problem(
        lambda x: 100 + x.mean((1, 2, 3)), torch.full((1, 1, 3, 3), 9.5), None, reference,
        averaged=True,
    )  # fmt: skip
    found = run(f"rise[cells=1,keep={keep},budget=4000]", problem, None).values
    torch.testing.assert_close(found, torch.full_like(found, (1 - keep) * 8), rtol=0.06, atol=0)


def test_it_skips_a_table(run):
    with pytest.raises(bench.Skip, match="needs images"):
        run("rise", bench.Problem(lambda x: x, torch.ones(2, 5)))
