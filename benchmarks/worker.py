"""One measurement, in a process of its own. `run.py` starts it.

Libraries are imported where they are used, so that a cold start pays only for its own side's.
"""

import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path
from statistics import median

MOST_KEPT = 50  # Elements of a variable; a larger one is a latent value for each row.
QUICK = 0.5  # Seconds. A slower job is not repeated.


def load(module, name):
    return next(case for case in import_module(module).CASES if case.name == name)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def repeated(measure, repeats):
    """Return the seconds that ``measure`` reports, as a median if they are few."""
    times = [measure()]
    while len(times) < repeats and times[0] < QUICK:
        times.append(measure())
    return median(times)


def ours(case, data, seed):
    fit = case.problem(data).fit(case.priors(), random_seed=seed, progressbar=False)
    stats = fit.idata["sample_stats"]
    checking, table = timed(fit.diagnose)
    checks = table.loc[case.estimand]
    return {
        "checking": checking,
        "ess": float(checks["ess_bulk"]),
        "r_hat": float(checks["r_hat"]),
        "divergences": int(stats["diverging"].sum()),
        "sampler": fit.sampler,
    }


def by_hand(case, data, seed):
    import pymc as pm

    def diagnose():
        import arviz as az

        return az.summary(trace, var_names=["effect"], kind="diagnostics")

    model = case.by_hand(data)
    variables = [*model.free_RVs, *model.deterministics]
    kept = [v.name for v in variables if all((n or 0) <= MOST_KEPT for n in v.type.shape)]
    trace = pm.sample(
        model=model,
        chains=4,
        cores=min(4, os.cpu_count() or 1),
        var_names=kept,
        random_seed=seed,
        quiet=True,
        compute_convergence_checks=False,
    )
    checking, table = timed(diagnose)
    checks = table.iloc[0]
    return {
        "checking": checking,
        "ess": float(checks["ess_bulk"]),
        "r_hat": float(checks["r_hat"]),
        "divergences": int(trace["sample_stats"]["diverging"].sum()),
        "sampling": float(trace["posterior"].attrs["sampling_time"]),
    }


def versus(module, name, side, sizes, seed, repeats, started):
    """Yield the wait for this process's first result, then a further problem of each size."""
    import_module("pymc")
    loading, case = timed(load, module, name)
    simulating, data = timed(case.data, sizes[0], seed + 1000)
    # Loading the case imports our package, which the plain model does not need.
    analyse, uncounted = (by_hand, loading + simulating) if side == "hand" else (ours, simulating)
    yield "first", analyse(case, data, seed) | {"seconds": time.time() - started - uncounted}
    for size in sizes:
        data = case.data(size, seed)
        runs = [timed(analyse, case, data, seed + i) for i in range(repeats)]
        seconds, result = sorted(runs, key=lambda run: run[1]["ess"] / run[0])[(repeats - 1) // 2]
        yield str(size), result | {"seconds": seconds}


def peer(module, name, index, seed, repeats):
    case = load(module, name)
    other = case.peers[index]
    data = case.data(other.size, seed)
    other.ours(data)
    yield "ours", repeated(lambda: timed(other.ours, data)[0], repeats)
    yield "theirs", repeated(lambda: other.theirs(data), repeats)


def calls(module, name, **options):
    from benchmarks.calls import time_calls

    yield "failed_calls", time_calls(load(module, name), **options)


if __name__ == "__main__":
    job, module, name, arguments, destination = sys.argv[1:]
    measure, results = {"calls": calls, "versus": versus, "peer": peer}[job], {}
    for key, result in measure(module, name, **json.loads(arguments)):
        results[key] = result
        Path(destination).write_text(json.dumps(results))  # Kept even if the rest is stopped.
