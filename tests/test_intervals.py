"""Every interval holds its level or is withheld, by simulation. Misses may exceed 5% only by sampling error."""

import numpy as np
import pytest
import scipy.stats

from sbq_torch.studies import intervals
from sbq_torch.studies.curves import Curves

SIZES = [2, 3, 5, 10, 30]
LAWS = {
    "normal": scipy.stats.norm(),
    "uniform": scipy.stats.uniform(),
    "skewed": scipy.stats.expon(),
    "solved or not": scipy.stats.bernoulli(0.8),
}
STEPS = np.append(0, np.geomspace(100, 1e6, 120).round())


def assert_holds(estimates, truth):
    misses = sum(low > truth or high < truth for _, low, high in estimates)
    assert scipy.stats.binomtest(int(misses), len(estimates), 0.05, alternative="greater").pvalue > 0.001


@pytest.mark.parametrize("seeds", SIZES)
@pytest.mark.parametrize("law", LAWS)
def test_a_mean(law, seeds):
    samples = LAWS[law].rvs((seeds, 600), random_state=0).astype(float)
    low, high = intervals.mean_interval(samples)
    assert_holds(list(zip(low, low, high, strict=True)), LAWS[law].mean())
    if seeds < 5:
        assert np.isnan(low).all()
    elif law == "normal":  # and it is not mostly withheld, or made useless, to get there
        width = np.nanmedian(high - low) / (2 * scipy.stats.t.isf(0.025, seeds - 1) / np.sqrt(seeds))
        assert np.isnan(low).mean() < 0.15 and width < 1.5


@pytest.mark.parametrize("seeds", SIZES)
@pytest.mark.parametrize("shape", ["sudden", "smooth", "noisy"])
def test_the_steps_to_a_level(shape, seeds):
    rng = np.random.default_rng(0)

    def runs(count):
        times = rng.lognormal(9, 0.4, (count, 1))
        rising = 1 / (1 + (times / np.maximum(STEPS, 1)) ** 3)
        return {"sudden": 1.0 * (rising > 0.5), "smooth": rising, "noisy": rng.normal(rising, 0.08)}[shape]

    estimates = [intervals.steps_estimate(STEPS, runs(seeds), 0.9) for _ in range(300)]
    assert_holds(estimates, intervals.first_reaching(STEPS, runs(20_000).mean(axis=0), 0.9))
    assert seeds < 10 or np.median([high / low for _, low, high in estimates]) < 4


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("law", ["normal", "skewed"])
def test_an_interquartile_mean(law, seeds):
    rng, shifts = np.random.default_rng(0), np.array([[0], [0.5], [1]])

    def tasks(count):
        return list(LAWS[law].rvs((3, count), random_state=rng) + shifts)

    truth = scipy.stats.trim_mean(np.concatenate(tasks(100_000)), 0.25)
    assert_holds([intervals.interquartile_mean(tasks(seeds)) for _ in range(200)], truth)


@pytest.mark.parametrize("seeds", [2, 3, 4, 10])
@pytest.mark.parametrize("tasks", [1, 5])
@pytest.mark.parametrize("lead", [0, 2])
def test_the_chance_of_improvement(lead, tasks, seeds):
    rng = np.random.default_rng(0)
    estimates = [
        intervals.chance_of_improvement(*rng.normal([[[lead]], [[0]]], size=(2, tasks, seeds))) for _ in range(300)
    ]
    assert_holds(estimates, scipy.stats.norm.cdf(lead / np.sqrt(2)))
    if lead and seeds == 10:
        assert np.mean([low > 0.5 for _, low, _ in estimates]) > 0.8


def test_the_values_by_hand():
    found = Curves(
        [{"step": [0, 10, 30], "mean_return": run, "normalised_return": run} for run in ([0, 1, 1], [0, 0.6, 1])]
    )
    assert (found.steps_to().value, found.steps_to(0.8).value, found.steps_to(2).value) == (30, 10, np.inf)
    assert found.area().value == pytest.approx((25 + 19) / 2 / 30) and np.isnan(found.area().low)
    assert intervals.interquartile_mean([np.array([0, 1, 2, 3]), np.array([4, 5, 6, 700])]).value == 3.5
    ours, theirs = [np.array([1, 3]), np.array([9, 9])], [np.array([1, 2]), np.array([0, 0, 0])]
    assert intervals.chance_of_improvement(ours, theirs).value == (2.5 / 4 + 1) / 2
