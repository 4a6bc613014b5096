from dataclasses import replace

import numpy as np
import pytest
from support import FAR, Scripted, random_problem

from cl_replay import Concurrent, Finetune, Hybrid, Sequential
from cl_replay.linear import EqualGaps, Problem, expected_errors, simulate, simulator
from cl_replay.replay import Everything, FeatureDistance, GradientCosine, PerClass, Reservoir, TaskBalanced


def distances(run, theory):
    """In standard errors, for F and G."""
    metrics = ("forgetting", "generalization")
    return [(getattr(run, m) - getattr(theory, m)) / getattr(run, f"{m}_se") for m in metrics]


def random_case(seed):
    """Stages are any subsets of the tasks, so a task may be left out or come several times."""
    rng = np.random.default_rng(seed)
    tasks = int(rng.integers(2, 6))
    plans = []
    for task in range(tasks):
        stages = [np.flatnonzero(rng.random(task + 1) < 0.6).tolist() for _ in range(rng.integers(1, 4))]
        chosen = stages[rng.integers(len(stages))]
        chosen += [task] * (task not in chosen)
        plans.append(stages)
    sizes = rng.integers(2, 9, tasks).tolist()
    problem = random_problem(seed, tasks, sum(sizes) + int(rng.integers(12, 30)), sizes, rng.choice([0, 0.1, 0.4]))
    return Scripted(plans), [TaskBalanced(9), Reservoir(11), PerClass(4), Everything()][seed % 4], problem


def test_simulation_agrees_with_theory_and_not_without_interference():
    without_term = []
    for seed in range(24):
        case = random_case(seed)
        run, theory = simulate(*case, trials=1000, seed=seed), expected_errors(*case, seed=seed)
        assert np.abs(distances(run, theory)).max() < 4
        theory.matrix = theory.matrix - theory.parts["interference"].matrix
        without_term.append(np.abs(distances(run, theory)).max())
    assert np.mean(np.array(without_term) > 4) > 0.5


@pytest.mark.parametrize(("buffer", "below"), [(TaskBalanced(24), 7), (Everything(), 20)])
def test_how_far_the_published_form_is_off(buffer, below):
    published = expected_errors(Concurrent(), buffer, FAR, interference=False)
    run = simulate(Concurrent(), buffer, FAR, trials=100)
    assert distances(run, published)[1] == pytest.approx(below, abs=3 + below / 5)


def test_stored_buffers():
    stored = replace(FAR, stored=True)
    assert simulate(Concurrent(), TaskBalanced(24), stored, 200).generalization == pytest.approx(1.154, abs=0.008)
    case = (Concurrent(), Everything(), replace(random_problem(0, 4, 50, [5, 9, 4, 7], 0.3), stored=True))
    assert np.abs(distances(simulate(*case, trials=1000), expected_errors(*case))).max() < 4


def test_a_stored_full_rehearsal_has_a_formula_between_tasks_without_replay():
    plans = [[[0]], [[1]], [[2, 0, 1]], [[3]]]
    case = (Scripted(plans), Everything(), replace(random_problem(0, 4, 50, [5, 9, 4, 7], 0.3), stored=True))
    assert np.abs(distances(simulate(*case, trials=1000), expected_errors(*case))).max() < 4


@pytest.mark.parametrize("stored", [False, True])
def test_data_dependent_plans_agree_with_a_plain_loop(stored):
    rng, problem, errors = np.random.default_rng(1), Problem(2, 24, 8, 0, EqualGaps(3), stored), []
    first, second = problem.full_vectors()
    for _ in range(3000):
        old, new = rng.normal(size=(2, 8, 24))
        w = np.linalg.pinv(old) @ old @ first
        kept = old if stored else rng.normal(size=(8, 24))
        # A stored memory is fitted exactly, so only the distance between the inputs can tell anything.
        score = -((kept.mean(0) - new.mean(0)) ** 2 + (kept.std(0) - new.std(0)) ** 2).sum()
        score /= (kept.var(0) + new.var(0)).sum() / 2
        one, other = kept.T @ kept @ (w - first), new.T @ new @ (w - second)
        cosine = 0 if stored else one @ other / np.linalg.norm(one) / np.linalg.norm(other)
        stages = [(new, new @ second), (kept, kept @ first)]
        if (score >= -0.42) if stored else (cosine >= -0.1):
            stages = [tuple(np.concatenate(part) for part in zip(*stages, strict=True))]
        for x, y in stages:
            w = w + np.linalg.pinv(x) @ (y - x @ w)
        errors.append(((w - [first, second]) ** 2).sum(1).mean())
    strategy = Hybrid(FeatureDistance(), threshold=-0.42) if stored else Hybrid(GradientCosine(), threshold=-0.1)
    run = simulate(strategy, Everything(), problem, trials=500)
    assert run.generalization == pytest.approx(np.mean(errors), abs=4 * run.generalization_se)
    assert run.generalization_se == pytest.approx(np.std(errors) / 500**0.5, rel=0.2)
    for pure in (Concurrent(), Sequential()):
        other = simulate(pure, Everything(), problem, trials=1000)
        assert abs(other.generalization - run.generalization) > 4 * run.generalization_se


def test_problems_that_share_their_inputs_each_agree_with_theory():
    problems = [Problem(3, 40, 6, noise, EqualGaps(gap)) for gap, noise in ((0, 0), (1, 0.5), (2.5, 0.1))]
    buffer = TaskBalanced(6)
    runs = simulator.simulate_all(Sequential(), [(buffer, each) for each in problems], trials=2000, seed=0)
    for run, problem in zip(runs, problems, strict=True):
        assert np.abs(distances(run, expected_errors(Sequential(), TaskBalanced(6), problem))).max() < 4


def test_past_the_limit_it_is_least_squares():
    run = simulate(Finetune(), Everything(), Problem(1, 10, 30, noise=0.5), trials=4000)
    assert run.generalization == pytest.approx(0.25 * 10 / (30 - 10 - 1), abs=4 * run.generalization_se)
    assert not run.heavy_tailed
    assert simulate(Finetune(), Everything(), Problem(1, 10, 10, noise=0.5), trials=10).heavy_tailed


def test_trials_run_in_bounded_chunks_whose_statistics_add_up(monkeypatch):
    chunks, run = [], simulator._Trials.train
    monkeypatch.setattr(simulator, "CHUNK_NUMBERS", 2000)
    monkeypatch.setattr(simulator._Trials, "train", lambda *args: chunks.append(run(*args)) or chunks[-1])
    found = simulate(Concurrent(), Everything(), Problem(2, 20, 5), trials=103)
    errors = np.concatenate([chunk[:, 0].numpy() for chunk in chunks])
    assert (len(errors), max(map(len, chunks))) == (103, 9)
    assert len(np.unique(errors[:, 0, 0])) == 103
    last, first = errors[:, -1], errors[:, 0, 0]
    for metric, values in {"generalization": last.mean(1), "forgetting": last[:, 0] - first}.items():
        assert getattr(found, metric) == pytest.approx(values.mean())
        assert getattr(found, f"{metric}_se") == pytest.approx(values.std(ddof=1) / 103**0.5)
