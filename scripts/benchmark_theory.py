"""Times the simulator against a loop over trials in NumPy, and the exact theory for 500 tasks."""

import argparse
import resource
import time

import numpy as np

from cl_replay import Concurrent, Sequential
from cl_replay.linear import EqualGaps, Problem, expected_errors, simulate
from cl_replay.linear.analysis import curve
from cl_replay.replay import TaskBalanced

GAPS = np.linspace(0, 2, 11).tolist()
STRATEGIES = (Concurrent(), Sequential())


def one_trial(rng: np.random.Generator, truths: np.ndarray, concurrent: bool) -> float:
    w = np.zeros(truths.shape[1])
    for task in range(len(truths)):
        counts = [(task, 24), *((old, 24 // task) for old in range(task))]
        for stage in [counts] if concurrent else [[pair] for pair in counts]:
            inputs = [rng.standard_normal((count, len(w))) for _, count in stage]
            y = np.concatenate([x @ truths[source] for x, (source, _) in zip(inputs, stage, strict=True)])
            x = np.concatenate(inputs)
            w = w + x.T @ np.linalg.solve(x @ x.T, y - x @ w)
    return float(np.square(w - truths).sum(1).mean())


def by_loop(gaps: list[float], trials: int) -> list[float]:
    rng = np.random.default_rng(0)
    truths = [Problem(truths=EqualGaps(gap)).full_vectors() for gap in gaps]
    return [
        float(np.mean([one_trial(rng, each, concurrent) for _ in range(trials)]))
        for concurrent in (True, False)
        for each in truths
    ]


def timed(function):
    start = time.perf_counter()
    value = function()
    return time.perf_counter() - start, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials, buffer = parser.parse_args().trials, TaskBalanced(24)

    for strategy in STRATEGIES:
        seconds, _ = timed(lambda s=strategy: expected_errors(s, TaskBalanced(700), Problem(500, 10**6, 700)))
        print(f"exact theory, 500 tasks, {type(strategy).__name__}: {seconds:.1f} s")
    print(f"peak memory so far: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")

    ours, rows = timed(
        lambda: [row for s in STRATEGIES for row in curve(s, (buffer, Problem()), "gap", GAPS, trials)]
    )
    loop, means = timed(lambda: by_loop(GAPS, trials))
    print(f"Figure 2: simulator {ours:.1f} s, loop {loop:.1f} s, ratio {loop / ours:.1f}")
    apart = [
        abs(row["simulated_generalization"] - mean) / (2**0.5 * row["simulated_generalization_se"])
        for row, mean in zip(rows, means, strict=True)
    ]
    print(f"  the two differ by at most {max(apart):.1f} standard errors")

    ours, _ = timed(lambda: [simulate(strategy, buffer, Problem(), trials) for strategy in STRATEGIES])
    loop, _ = timed(lambda: by_loop([1.0], trials))
    print(f"one gap alone: simulator {ours:.1f} s, loop {loop:.1f} s, ratio {loop / ours:.1f}")


if __name__ == "__main__":
    main()
