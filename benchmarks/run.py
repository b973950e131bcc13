"""Time bayes_sens beside plain PyMC and its peers, and print Markdown tables.

calls  every public call at a textbook size, a large one and a tenth of it, with peak memory
warm   effective draws per second on a further problem, in a process that has already done one
cold   the wait for a first answer, in a new process with an empty compile cache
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
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.calls import chosen_calls  # noqa: E402
from benchmarks.output import header, number, row  # noqa: E402


class JobError(Exception):
    """A measurement that crashed or ran out of time."""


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

    def launch(self, job, module, case, stream=False, **arguments):
        """Run a job with an empty compile cache; return its result and the seconds it lasted."""
        arguments |= {"seed": self.options.seed}
        command = [sys.executable, "-m", "benchmarks.worker", job, module, case.name]
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {
                "PYTENSOR_FLAGS": f"base_compiledir={cache}",
                "NUMBA_CACHE_DIR": cache,
                "MPLBACKEND": "agg",
            }
            result, start = Path(cache, "result.json"), time.perf_counter()
            try:
                done = subprocess.run(
                    [*command, json.dumps(arguments), result],
                    cwd=ROOT,
                    env=environment,
                    stdout=None if stream else subprocess.DEVNULL,
                    stderr=subprocess.PIPE,
                    text=True,
                    timeout=self.options.timeout,
                )
            except subprocess.TimeoutExpired:
                raise JobError(f"stopped after {self.options.timeout:g} s") from None
            seconds = time.perf_counter() - start
            if done.returncode:
                print(done.stderr, file=sys.stderr)
                raise JobError(f"failed with exit code {done.returncode}")
            return json.loads(result.read_text()), seconds

    def measure(self, job, module, case, **arguments):
        """Return a job's result, with ``lasted``; or only ``failure``, in words."""
        try:
            result, seconds = self.launch(job, module, case, **arguments)
        except JobError as error:
            self.failures += 1
            return {"failure": str(error)}
        return result | {"lasted": seconds}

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

    def _pairs(self, job, cases, **arguments):
        for module, case in cases:
            for size in chosen_sizes(case.by_hand_sizes, self.options.size):
                ours = self.measure(job, module, case, side="ours", size=size, **arguments)
                if self.options.ours_only:
                    yield case, size, ours, {"failure": "not run"}
                else:
                    hand = self.measure(job, module, case, side="hand", size=size, **arguments)
                    yield case, size, ours, hand

    def warm(self, cases):
        print("Ours is construction, `fit`, `idata` and `diagnose()`. By hand is the model,")
        print(
            "`pm.sample` and the same diagnostics. ESS is the estimand's bulk ESS. The ratios are"
        )
        print("of ESS per second: with compiling counted, and against NUTS's sampling alone.\n")
        header(
            "Case", "Size", "Ours s", "In diagnose s", "ESS", "By hand s", "Sampling s",
            "ESS by hand", "Ratio", "Ratio, sampling alone", "Notes",
        )  # fmt: skip
        for case, size, ours, hand in self._pairs("warm", cases, repeats=self.options.repeats):
            rate = _ratio(ours.get("ess"), ours.get("seconds"))
            ratios = [
                _ratio(rate, _ratio(hand.get("ess"), hand.get(key)))
                for key in ("seconds", "sampling")
            ]
            figures = [ours.get(key) for key in ("seconds", "checking", "ess")]
            figures += [hand.get(key) for key in ("seconds", "sampling", "ess")]
            row(case.name, f"{size:,}", *map(number, figures + ratios), _notes(ours, hand))
        print()
        for _, case in cases:
            if case.by_hand_sizes and case.difference:
                print(f"- {case.name}, by hand: {case.difference}")

    def cold(self, cases):
        print("From starting Python to checked draws, with bytecode cached and nothing compiled.\n")
        header(
            "Case", "Size", "Ours s", "ESS", "By hand s", "ESS by hand",
            "Ratio of waits", "Ratio of ESS per second", "Notes",
        )  # fmt: skip
        for case, size, ours, hand in self._pairs("cold", cases):
            waits = [r["lasted"] - r["uncounted"] if "lasted" in r else None for r in (ours, hand)]
            rates = _ratio(ours.get("ess"), waits[0]), _ratio(hand.get("ess"), waits[1])
            figures = [waits[0], ours.get("ess"), waits[1], hand.get("ess")]
            figures += [_ratio(waits[1], waits[0]), _ratio(*rates)]
            row(case.name, f"{size:,}", *map(number, figures), _notes(ours, hand))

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
    sections = ["calls", "warm", "cold", "peers"]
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
    if "cold" in (options.section or sections):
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
