"""Runs trials of a scenario, and reports those whose outcome differs from the fault-free run's."""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.crash_points.injection import CrashPoint
from benchmarks.crash_points.trials import Scenario, Trial
from benchmarks.s3_proxy import Fault, S3Proxy

type FaultRule = Callable[[int, str, str], Fault | None]
"""Returns the fault of a trial's request, given its index, method and path."""


class ScenarioChecker:
    """Runs `scenario` without faults on the inputs in `directory`, as the baseline of its checks.

    Each check returns a description of what went wrong, or None. Checks can run concurrently.
    """

    def __init__(self, scenario: Scenario, directory: Path, proxy: S3Proxy | None = None) -> None:
        self._scenario, self._directory = scenario, directory
        self._rules: dict[str, Callable[[str, str], Fault | None]] = {}  # by storage root name
        if proxy:
            proxy.inject_fault = self._get_fault
        self.operations, self._expected = Trial(scenario, directory).run_baseline()
        self.crash_points = [
            CrashPoint(index, phase)
            for index, operation in enumerate(self.operations)
            for phase in operation.get_phases()
        ]

    def check_crash(self, crash_point: CrashPoint) -> str | None:
        trial = Trial(self._scenario, self._directory)
        trial.train_until_crash(crash_point)
        return self._resume_and_compare(
            trial, f"{crash_point.phase} {self.operations[crash_point[0]]}"
        )

    def list_write_requests(self) -> list[int]:
        """Return the indices of the fault-free run's S3 requests that change the bucket."""
        trial, methods = Trial(self._scenario, self._directory), []
        with self._inject_faults(trial, lambda index, method, path: methods.append(method)):
            trial.train_until_error()
        return [index for index, method in enumerate(methods) if method not in ("GET", "HEAD")]

    def check_transient_error(self, fault: Fault, stride: int = 1) -> str | None:
        """Fail every `stride`-th request once, alternately before and after it takes effect.

        The run must finish without a restart.
        """
        trial, counter = Trial(self._scenario, self._directory), itertools.count()
        awaiting_retry: set[tuple[str, str]] = set()

        def fail_first_attempt(index: int, method: str, path: str) -> Fault | None:
            if (method, path) in awaiting_retry:
                awaiting_retry.remove((method, path))
                return None
            fault_index, remainder = divmod(next(counter), stride)
            if remainder:
                return None
            awaiting_retry.add((method, path))
            return dataclasses.replace(fault, after_forwarding=fault_index % 2 == 1)

        name = fault.code or "a dropped connection"
        with self._inject_faults(trial, fail_first_attempt):
            if message := trial.train_until_error():
                return f"{name} ended the run: {message}"
        return self._resume_and_compare(trial, name)

    def check_permanent_error(self, fault: Fault, first_request: int) -> str | None:
        """Fail every request from the index `first_request` on, and then resume without faults."""
        trial, name = Trial(self._scenario, self._directory), f"{fault.code} at {first_request}"
        with self._inject_faults(
            trial, lambda index, *_: fault if index >= first_request else None
        ):
            message = trial.train_until_error()
        if message and fault.code not in message:
            return f"{name} is not named in: {message}"
        return self._resume_and_compare(trial, name)

    def _resume_and_compare(self, trial: Trial, name: str) -> str | None:
        try:
            outcome = trial.resume_run()
        except AssertionError as error:
            return f"{name}: {error}"
        differences = _find_differences(outcome, self._expected)
        return f"{name}: {differences}" if differences else None

    @contextmanager
    def _inject_faults(self, trial: Trial, rule: FaultRule) -> Iterator[None]:
        indices, lock = itertools.count(), threading.Lock()

        def apply_rule(method: str, path: str) -> Fault | None:
            with lock:
                return rule(next(indices), method, path)

        self._rules[trial.storage.name] = apply_rule
        try:
            yield
        finally:
            del self._rules[trial.storage.name]

    def _get_fault(self, method: str, path: str) -> Fault | None:
        rules = [rule for name, rule in list(self._rules.items()) if name in path]
        return rules[0](method, path) if rules else None


def _find_differences(actual: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    differences = []
    for key in actual.keys() | expected.keys():
        values = actual.get(key, "absent"), expected.get(key, "absent")
        if all(isinstance(value, dict) for value in values):
            differences += [f"{key}: {item}" for item in _find_differences(*values)]
        elif values[0] != values[1]:
            differences.append("{} is {}, not {}".format(key, *values))
    return differences
