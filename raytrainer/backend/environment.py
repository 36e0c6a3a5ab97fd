"""Helpers for environment variables."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables` in `os.environ`, and restore their previous values on exit."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def read_environment(defaults: Mapping[str, str]) -> dict[str, str]:
    """Return the value of each variable in `defaults`, or its default if it is not set."""
    return {name: os.environ.get(name, default) for name, default in defaults.items()}
