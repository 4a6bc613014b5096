"""Expected values come from the two papers' equations, typed in here, and from independently checked tables."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FAR, Scripted, random_problem

from cl_replay import Concurrent, Finetune, Hybrid, Sequential
from cl_replay.errors import UsageError
from cl_replay.linear import (
    BestPlan,
    Clustered,
    EqualGaps,
    NoFormula,
    Problem,
    crossing_gap,
    expected_errors,
    memory_conditions,
    two_task_thresholds,
)
from cl_replay.linear.thresholds import gap_coefficient
from cl_replay.replay import Everything, GradientCosine, RandomOrder, Reservoir, TaskBalanced, TrueGap

NEAR = Problem(truths=EqualGaps(0.2))
NOISY = Problem(4, 100, 20, 0.5, EqualGaps(1.0))


@pytest.mark.parametrize(
    ("problem", "strategy", "buffer", "forgetting", "generalization"),
    [
        (NEAR, Finetune(), TaskBalanced(24), -0.081832, 0.816847),
        (NEAR, Concurrent(), TaskBalanced(24), -0.154967, 0.696277),
        (NEAR, Sequential(), TaskBalanced(24), -0.152632, 0.700771),
        (FAR, Finetune(), TaskBalanced(24), 0.114643, 1.130824),
        (FAR, Concurrent(), TaskBalanced(24), 0.139539, 1.240703),
        (FAR, Sequential(), TaskBalanced(24), 0.120289, 1.213735),
        (FAR, Concurrent(), Everything(), 0.260282, 1.428059),
        (NOISY, Concurrent(), TaskBalanced(17), 0.226690, 1.252188),
        (NOISY, Sequential(), TaskBalanced(17), 0.072630, 1.037508),
    ],
)
def test_checked_values(problem, strategy, buffer, forgetting, generalization):
    errors = expected_errors(strategy, buffer, problem)
    assert (errors.forgetting, errors.generalization) == pytest.approx((forgetting, generalization), abs=5e-7)


def test_checked_values_of_the_published_form_and_of_stored_rehearsal():
    def error(buffer, problem=FAR, **options):
        return expected_errors(Concurrent(), buffer, problem, **options).generalization

    assert error(Reservoir(24), interference=False) == pytest.approx(1.218529, abs=5e-7)
    assert error(Everything(), interference=False) == pytest.approx(1.328572, abs=5e-7)
    assert error(Everything(), replace(FAR, stored=True)) == pytest.approx(1.204792, abs=5e-7)


@pytest.mark.parametrize(("tasks", "expected", "digits"), [(5, (0.3947, 0.4571), 4), (2, (0.451474, 0.600765), 6)])
def test_checked_crossings(tasks, expected, digits):
    setting = (Concurrent(), Sequential(), TaskBalanced(24), Problem(tasks))
    assert tuple(round(crossing_gap(*setting, m), digits) for m in ("forgetting", "generalization")) == expected


def test_strategies_that_never_cross():
    assert crossing_gap(Concurrent(), Concurrent(), TaskBalanced(24)) is None
    assert crossing_gap(BestPlan(), Sequential(), TaskBalanced(24)) is None


def test_checked_coefficients():
    assert [round(gap_coefficient(50, 10_000, 70, m, j=30, i=20), 6) for m in (0, 35, 70)] == [
        0.005227,
        0.007461,
        0.009403,
    ]
    assert [round(gap_coefficient(50, 500, 70, m, j=40), 6) for m in (0, 35, 70)] == [
        0.030982,
        0.019796,
        0.015547,
    ]
    # Remark 3's term is the first task's coefficient, less its last replay.
    assert [round(gap_coefficient(3, 500, 20, m, j=1) - m / 1000, 4) for m in (0, 10, 20)] == [
        0.0369,
        0.0541,
        0.0707,
    ]


def equations_37_to_40(p, n, m, variance, first, second, gap):
    together, alone, review = (count * variance / (p - count - 1) for count in (n + m, n, m))
    f_concurrent = (
        -(n + m) / p * (1 - n / p) * first
        + n / p * (1 + m / (p - n - m - 1)) * gap
        + together
        - (n + m) / p * alone
    )
    g_concurrent = (
        (1 - (n + m) / p) * (1 - n / p) * (first + second) / 2
        + ((2 * n + m) / p + 2 * n * m / (p * (p - n - m - 1)) - n * (n + m) / p**2) * gap / 2
        + together
        + (1 - (n + m) / p) * alone
    )
    f_sequential = (
        (-(n + m) / p + n * m / p**2) * (1 - n / p) * first
        + (1 - m / p) * n / p * gap
        + (1 - (n + 2 * m) / p + n * m / p**2) * alone
        + review
    )
    g_sequential = (
        (1 - m / p) * (1 - n / p) ** 2 * (first + second) / 2
        + ((2 * n + m) / p - n * (n + 2 * m) / p**2 + n**2 * m / p**3) * gap / 2
        + (1 - m / p) * (2 - n / p) * alone
        + review
    )
    return f_concurrent, g_concurrent, f_sequential, g_sequential


@given(st.integers(0, 999), st.integers(1, 30), st.integers(1, 30), st.integers(2, 200), st.floats(0, 2))
def test_two_tasks_equal_equations_37_to_40(seed, n, m, room, noise):
    m = min(m, n)
    p = n + m + room
    problem = random_problem(seed, 2, p, n, noise)
    first, second, gap = (np.sum(v**2) for v in (*problem.vectors, problem.vectors[0] - problem.vectors[1]))
    printed = equations_37_to_40(p, n, m, noise**2, first, second, gap)
    ours = [expected_errors(strategy, TaskBalanced(m), problem) for strategy in (Concurrent(), Sequential())]
    assert [x for each in ours for x in (each.forgetting, each.generalization)] == pytest.approx(printed, abs=1e-10)

    for index, (threshold, norms) in enumerate(
        zip(two_task_thresholds(p, n, m).values(), (first, first + second), strict=True)
    ):
        margin = threshold.gap * gap + threshold.noise * noise**2 - norms
        scale = n * m / p**2 * (1 - n / p) / (index + 1)
        assert margin * scale == pytest.approx(printed[index] - printed[index + 2], abs=1e-10)


def test_parts_equal_the_terms_of_equation_37():
    parts = expected_errors(Concurrent(), TaskBalanced(10), Problem(2, 100, 20, 0.5, EqualGaps(1.5))).parts
    expected = [-0.3 * 0.8, 0.2 * 1.5, 0.2 * 10 / 69 * 1.5, 0.25 * (30 / 69 - 0.3 * 20 / 79)]
    assert list(parts) == ["norm", "task_gap", "interference", "noise"]
    assert [part.forgetting for part in parts.values()] == pytest.approx(expected)


@given(st.integers(0, 999), st.integers(2, 7), st.integers(0, 9), st.booleans())
def test_the_published_form_equals_recursions_14_and_21(seed, tasks, memory, full):
    d, s = 80, 9
    problem = random_problem(seed, tasks, d, s)
    w = problem.vectors
    gaps, error, rows = ((w[:, None] - w) ** 2).sum(2), (w**2).sum(1), []
    for t in range(1, tasks + 1):
        if full or t == 1:
            error = (1 - t * s / d) * error + s / d * gaps[:t].sum(0)
        else:
            replayed = memory / ((t - 1) * d) * gaps[: t - 1].sum(0)
            error = (1 - (memory + s) / d) * error + replayed + s / d * gaps[t - 1]
        rows.append(error)
    ours = expected_errors(Concurrent(), Everything() if full else Reservoir(memory), problem, interference=False)
    np.testing.assert_allclose(ours.matrix, rows, atol=1e-12)


@given(st.integers(2, 8), st.integers(100, 900), st.integers(1, 12))
def test_where_the_conditions_hold_memory_helps_identical_tasks(tasks, dim, memory):
    problem = Problem(tasks, dim, 12, truths=EqualGaps(0))
    without = expected_errors(Finetune(), Everything(), problem).forgetting
    for holds, buffer in zip(
        memory_conditions(tasks, dim, 12, memory).values(), (Reservoir(memory), Everything()), strict=True
    ):
        assert not holds or expected_errors(Concurrent(), buffer, problem, interference=False).forgetting < without


def test_the_conditions_at_their_edges():
    assert [memory_conditions(5, dim, 24, 24)["reservoir"] for dim in (192, 193)] == [False, True]
    assert [memory_conditions(5, dim, 24, 24)["full_rehearsal"] for dim in (600, 601)] == [False, True]


def every_hybrid_plan(task):
    for count in range(task + 1):
        for reviewed in itertools.permutations(range(task), count):
            yield [[task, *(set(range(task)) - set(reviewed))], *([old] for old in reviewed)]


@pytest.mark.parametrize("seed", range(12))
def test_the_best_plan_equals_a_search_of_all_whole_streams(seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(seed, 4, int(rng.integers(20, 120)), rng.integers(3, 14, 4).tolist(), seed % 3 * 0.2)
    buffer, errors = TaskBalanced(int(rng.integers(4, 20))), []
    for plans in itertools.product(*map(every_hybrid_plan, range(4))):
        try:
            errors.append(expected_errors(Scripted(plans), buffer, problem).generalization)
        except NoFormula:
            continue
    assert expected_errors(BestPlan(), buffer, problem).generalization == pytest.approx(min(errors), abs=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_greedy_search_lies_between_the_best_and_the_pure_strategies(seed):
    problem = random_problem(seed, 9, 300, 20, 0.1)
    strategies = (BestPlan(), BestPlan(exhaustive_up_to=0), Concurrent(), Sequential())
    best, greedy, *pure = (expected_errors(each, TaskBalanced(20), problem).generalization for each in strategies)
    assert best <= greedy + 1e-12 < min(pure)


def test_an_outlier_is_reviewed_first():
    problem = Problem(truths=Clustered(outliers=[2], gap=0.05))
    assert expected_errors(Hybrid(TrueGap()), TaskBalanced(24), problem).plans[-1].stages == [
        [4, 0, 1, 3],
        [2],
    ]
    assert expected_errors(BestPlan(), TaskBalanced(24), problem).plans[-1].stages[1] == [2]


@given(st.integers(2, 30), st.floats(0, 1))
def test_equal_gaps_are_equal_and_on_the_sphere(tasks, share):
    gap = share * 2 * tasks / (tasks - 1)
    w = Problem(tasks, 40, 2, truths=EqualGaps(gap)).full_vectors()
    np.testing.assert_allclose((w**2).sum(1), 1, atol=1e-9)
    np.testing.assert_allclose(((w[:, None] - w) ** 2).sum(2), gap * (1 - np.eye(tasks)), atol=1e-9)


@pytest.mark.parametrize(
    ("strategy", "buffer", "outcomes"),
    [
        (Sequential(RandomOrder()), TaskBalanced(24), 2),
        (Concurrent(), Reservoir(24), 2),
        (Sequential(), Everything(), 1),
    ],
)
def test_random_plans_and_buffers_follow_the_seed(strategy, buffer, outcomes):
    problem = Problem(truths=Clustered())
    assert len({expected_errors(strategy, buffer, problem, seed=seed).forgetting for seed in (0, 0, 1)}) == outcomes


def test_limits_are_named():
    assert expected_errors(Concurrent(), TaskBalanced(24), Problem(dim=50)).generalization > 0
    with pytest.raises(NoFormula, match="N = 48 samples, and the theory needs N < dim - 1 = 48"):
        expected_errors(Concurrent(), TaskBalanced(24), Problem(dim=49))
    with pytest.raises(NoFormula, match="stored"):
        expected_errors(Concurrent(), TaskBalanced(24), Problem(stored=True))
    with pytest.raises(NoFormula, match="depends on the drawn samples"):
        expected_errors(Hybrid(GradientCosine()), TaskBalanced(24))
    with pytest.raises(UsageError, match=r"2T/\(T-1\) = 2.5"):
        Problem(truths=EqualGaps(2.6))
    with pytest.raises(UsageError, match="no 5 unit vectors"):
        Problem(truths=Clustered(outliers=[0, 1], outlier_gap=3.9))
