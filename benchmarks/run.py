"""Time bayes_sens beside plain PyMC and its peers, and print Markdown tables.

calls  every public call at a textbook size, a large one and a tenth of it, with peak memory
pymc   against plain PyMC: the wait for a first answer in a new process with an empty compile
       cache, and then effective draws per second on further problems
peers  the same job in another tool
"""

import argparse
import compileall
import json
import os
import platform
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.calls import chosen_calls  # noqa: E402
from benchmarks.output import header, number, row  # noqa: E402


def discover():
    """Return every case with the name of its module."""
    names = [
        f"benchmarks.cases.{path.stem}" for path in sorted(ROOT.glob("benchmarks/cases/[!_]*.py"))
    ]
    return [(name, case) for name in names for case in import_module(name).CASES]


def chosen_sizes(offered, wanted):
    """Pick from a case's own sizes; a number stands for itself."""
    offered = sorted(set(offered))
    if not offered or not wanted:
        return offered
    named = {"small": offered[:1], "large": offered[1:]}
    return sorted(
        {size for word in wanted for size in (named[word] if word in named else [int(word)])}
    )


class Runner:
    """Starts each measurement in its own process, and counts those that fail."""

    def __init__(self, options):
        self.options, self.failures = options, 0

    def measure(self, job, module, case, stream=False, **arguments):
        """Run a job with an empty compile cache. Return its results, and any ``failure``."""
        arguments |= {"seed": self.options.seed}
        command = [sys.executable, "-m", "benchmarks.worker", job, module, case.name]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {
                "PYTENSOR_FLAGS": f"base_compiledir={cache}",
                "NUMBA_CACHE_DIR": cache,
                "MPLBACKEND": "agg",
            }
            results, failure = Path(cache, "results.json"), None
            results.write_text("{}")
            try:
                subprocess.run(
                    [*command, json.dumps(arguments), results],
                    cwd=ROOT,
                    env=environment,
                    stdout=None if stream else subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                    timeout=self.options.timeout,
                    check=True,
                )
            except subprocess.TimeoutExpired:
                failure = f"stopped after {self.options.timeout:g} s"
            except subprocess.CalledProcessError as error:
                print(error.stderr, file=sys.stderr)
                failure = f"failed with exit code {error.returncode}"
            self.failures += bool(failure)
            return json.loads(results.read_text()) | ({"failure": failure} if failure else {})

    def calls(self, cases):
        print("Seconds for each call on a fresh problem or fit, so that nothing is cached.")
        print("Memory is the most that the call allocates at the largest size.\n")
        for module, case in cases:
            small, large = case.sizes
            offered = [small, large] + [large // 10] * (large // 10 >= min(small, 30))
            sizes = chosen_sizes(offered, self.options.size)
            if not sizes:
                continue
            print(f"### {case.name}\n", flush=True)
            result = self.measure(
                "calls",
                module,
                case,
                stream=True,
                sizes=sizes,
                repeats=self.options.repeats,
                only=self.options.call,
                trace_memory=not self.options.no_trace,
            )
            self.failures += result.get("failed_calls", 0)
            print(
                f"\nThe process {result['failure']}.\n" if "failure" in result else "", flush=True
            )

    def pymc(self, cases):
        print("Ours is construction, `fit` and `idata`; by hand is the model and `pm.sample`.")
        print("A first result counts from starting Python, with bytecode cached, and its ratios")
        print("are of waits. The others are of bulk ESS per second. The second ratio adds")
        print("`diagnose()` and `az.summary`; the third leaves out PyMC's compiling.\n")
        header(
            "Case", "Size", "Ours s", "ESS", "By hand s", "ESS by hand",
            "Ratio", "With diagnostics", "Against sampling alone", "Notes",
        )  # fmt: skip
        plain = {}  # Cases may share a model written by hand.
        for module, case in cases:
            if not (sizes := chosen_sizes(case.by_hand_sizes, self.options.size)):
                continue
            run = partial(self.measure, "versus", module, case, sizes=sizes)
            ours = run(side="ours", repeats=self.options.repeats, started=time.time())
            if case.by_hand not in plain and not self.options.ours_only:
                plain[case.by_hand] = run(side="hand", repeats=1, started=time.time())
            for key in ["first", *map(str, sizes)]:
                size = f"{sizes[0]:,}, first result" if key == "first" else f"{int(key):,}"
                sides = [
                    side.get(key, {"failure": side.get("failure", "not run")})
                    for side in (ours, plain.get(case.by_hand, {}))
                ]
                row(case.name, size, *_comparison(*sides, key == "first"), _notes(*sides))
        print()
        for _, case in cases:
            if case.by_hand_sizes and case.difference:
                print(f"- {case.name}, by hand: {case.difference}")

    def peers(self, cases):
        print("Neither side's time includes starting up or loading its libraries.\n")
        header("Case", "Peer", "Size", "Ours s", "Theirs s", "Ratio", "Notes")
        for module, case in cases:
            for index, peer in enumerate(case.peers):
                offered = [other.size for other in case.peers if other.name == peer.name]
                if peer.size in chosen_sizes(offered, self.options.size):
                    found = self.measure(
                        "peer", module, case, index=index, repeats=self.options.repeats
                    )
                    ours, theirs = found.get("ours"), found.get("theirs")
                    figures = map(number, (ours, theirs, _ratio(theirs, ours)))
                    row(case.name, peer.name, f"{peer.size:,}", *figures, found.get("failure", ""))


def _ratio(top, bottom):
    return top / bottom if top and bottom else None


def _comparison(ours, hand, first):
    waits = [side["seconds"] - side["checking"] if "ess" in side else None for side in (ours, hand)]
    pairs = [waits, (ours.get("seconds"), hand.get("seconds")), (waits[0], hand.get("sampling"))]
    ratios = [_ratio(theirs, own) for own, theirs in pairs]
    if first:
        ratios[2] = None
    elif all(ratios):
        ratios = [ratio * ours["ess"] / hand["ess"] for ratio in ratios]
    return map(number, [waits[0], ours.get("ess"), waits[1], hand.get("ess"), *ratios])


def _notes(ours, hand):
    notes = []
    for side, result in (("ours", ours), ("by hand", hand)):
        found = [result["failure"]] if "failure" in result else []
        found += ["NUTS"] * (result.get("sampler") == "nuts")
        found += [f"R-hat {result['r_hat']:.2f}"] if result.get("r_hat", 1) > 1.01 else []
        found += [f"{result['divergences']} divergences"] if result.get("divergences") else []
        notes += [f"{side}: {', '.join(found)}"] if found else []
    return "; ".join(notes)


def describe_machine():
    packages = ", ".join(f"{name} {version(name)}" for name in ("pymc", "nutpie", "numpy"))
    threads = os.environ.get("OMP_NUM_THREADS", "unset")
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    print(f"{machine}, OMP_NUM_THREADS {threads};")
    print(f"Python {platform.python_version()}, {packages}. Times are wall-clock.")


def size_argument(word):
    return word if word in {"small", "large"} else str(int(word))


def main():
    sections = ["calls", "pymc", "peers"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("section", nargs="*", help="the sections to run; all by default")
    parser.add_argument("--case", nargs="+", help="names of cases, or of their modules")
    parser.add_argument("--size", nargs="+", type=size_argument, help="small, large or numbers")
    parser.add_argument("--call", nargs="+", help="for calls: names such as fit, or plot")
    parser.add_argument("--no-trace", action="store_true", help="for calls: skip each one's memory")
    parser.add_argument("--repeats", type=int, default=3, help="of each quick timing (default 3)")
    parser.add_argument("--seed", type=int, default=1, help="of the data and the draws")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each process")
    parser.add_argument("--ours-only", action="store_true", help="skip plain PyMC")
    parser.add_argument("--list", action="store_true", help="list the cases and stop")
    options = parser.parse_args()
    if unknown := set(options.section) - set(sections):
        parser.error(f"no section {', '.join(sorted(unknown))}; choose from {', '.join(sections)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if unknown := [name for name in options.call or () if not chosen_calls([name])]:
        parser.error(f"no call {', '.join(unknown)}; choose from {', '.join(chosen_calls(None))}")
    cases = discover()
    if options.case:
        names = [{case.name, module.rpartition(".")[2]} for module, case in cases]
        if unknown := set(options.case).difference(*names):
            parser.error(f"no case {', '.join(sorted(unknown))}; see --list")
        cases = [pair for pair, own in zip(cases, names, strict=True) if own & set(options.case)]
    if options.list:
        header("Case", "Module", "Sizes", "By hand", "Peers")
        for module, case in cases:
            peers = "; ".join(dict.fromkeys(peer.name for peer in case.peers))
            row(case.name, module, case.sizes, case.by_hand_sizes or "", peers)
        return 0
    if "pymc" in (options.section or sections):
        # This writes bytecode even under PYTHONDONTWRITEBYTECODE, as an installer would.
        for folder in (ROOT / "bayes_sens", ROOT / "benchmarks", sysconfig.get_path("purelib")):
            compileall.compile_dir(folder, quiet=2)
    describe_machine()
    runner = Runner(options)
    for section in options.section or sections:
        print(f"\n## {section}\n")
        getattr(runner, section)(cases)
    return int(runner.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
