"""Crashes short runs at every storage operation, resumes them, and compares with fault-free runs.

Each crash is a process exit without cleanup. `s3-errors` injects S3's error responses instead.
"""

import itertools
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import create_parser, describe_environment, print_table
from benchmarks.crash_points.checks import ScenarioChecker
from benchmarks.crash_points.trials import PRELOADED_MODULES, SCENARIOS, write_inputs
from benchmarks.s3_proxy import DROPPED_CONNECTION, S3_ERRORS, S3Proxy
from benchmarks.s3_server import run_s3_server

type Row = tuple[str, int, int]  # the name, the number of trials, and the number of failures


def summarize_trials(name: str, failures: Iterable[str | None]) -> Row:
    trial_count = failure_count = 0
    for failure in failures:
        trial_count += 1
        if failure:
            failure_count += 1
            print(f"{name}: {failure}", file=sys.stderr, flush=True)
    return name, trial_count, failure_count


def check_s3_errors(directory: Path, proxy: S3Proxy, pool: Executor) -> Iterator[Row]:
    checker = ScenarioChecker(SCENARIOS["s3"], directory, proxy)
    transient = [DROPPED_CONNECTION, *(f for f in S3_ERRORS.values() if f.is_transient)]
    permanent = [fault for fault in S3_ERRORS.values() if not fault.is_transient]
    yield summarize_trials(
        "A transient error on every request", pool.map(checker.check_transient_error, transient)
    )
    yield summarize_trials(
        "A permanent error from each write on",
        pool.map(
            checker.check_permanent_error, itertools.cycle(permanent), checker.list_write_requests()
        ),
    )


def run_checks(names: list[str], directory: Path) -> Iterator[Row]:
    write_inputs(directory)
    with ThreadPoolExecutor(os.cpu_count()) as pool, ExitStack() as stack:
        proxy = None
        for name in names:
            if name.startswith("s3"):
                proxy = proxy or stack.enter_context(run_s3_server())
            if proxy and name == "s3-errors":
                yield from check_s3_errors(directory, proxy, pool)
            else:
                checker = ScenarioChecker(SCENARIOS[name], directory)
                yield summarize_trials(name, pool.map(checker.check_crash, checker.crash_points))


def main() -> None:
    all_names = [*SCENARIOS, "s3-errors"]
    parser = create_parser(__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(all_names)}; default: all")
    names = parser.parse_args().names or all_names
    multiprocessing.set_forkserver_preload(PRELOADED_MODULES)
    print(describe_environment(), flush=True)
    with tempfile.TemporaryDirectory() as directory:
        rows, printed_rows = itertools.tee(run_checks(names, Path(directory)))
        print_table(["Scenario", "Trials", "Failures"], printed_rows)
        sys.exit(any(failure_count for _, _, failure_count in rows))


if __name__ == "__main__":
    main()
