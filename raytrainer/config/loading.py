"""Builds a validated `Config` from a YAML file or a dict, and applies overrides."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from raytrainer import plain_yaml
from raytrainer.config.schema import Config
from raytrainer.config.section import Section
from raytrainer.errors import InputError


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config,
    overrides: Mapping[str, Any] | None = None,
) -> Config:
    """Return the validated config, or raise an `InputError` that names each invalid key.

    Args:
        source: The path of a YAML file, a nested mapping or a `Config`. It is not modified.
        overrides: Values that replace those in `source`, by dotted key.
    """
    if isinstance(source, Config | Mapping):
        values, source_name = source, "The config"
    else:
        path = Path(source)
        values, source_name = {"name": path.stem, **_read_config_file(path)}, str(source)
    values = _copy_as_dicts(values)
    for key, value in (overrides or {}).items():
        _apply_override(values, key, value)
    values.setdefault("data", {})
    if overrides:
        source_name += ", with its overrides,"
    return Config.parse_values(values, source_name)


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parse the `key=value` strings in `arguments`.

    Only lists, mappings, quoted strings and null are parsed as YAML, so paths need no quoting.
    """
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise InputError(f"'{argument}' should be key=value, as in train.epochs=5.")
        is_yaml = value.startswith(("[", "{", '"', "'")) or value in ("", "null", "~")
        if key.endswith("filename_pattern") and value.startswith("["):
            is_yaml = False  # a character class
        overrides[key.lstrip("-")] = plain_yaml.parse_yaml(value, key) if is_yaml else value
    return overrides


def flatten_keys(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (`prefix` + dotted key, value) for each leaf of the nested dict `values`."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from flatten_keys(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_config_file(path: Path) -> dict[str, Any]:
    try:
        with path.expanduser().open("rb") as file:
            values = plain_yaml.parse_yaml(file.read(plain_yaml.MAX_BYTES + 1), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} should be a YAML mapping, as in `data: {{train: clips.csv}}`.")
    return values


def _copy_as_dicts(values: Any) -> Any:
    """Copy nested sections and mappings to dicts, so that overrides do not mutate `values`."""
    if isinstance(values, Section):
        values = {key: getattr(values, key) for key in values.model_fields_set}
    if isinstance(values, Mapping):
        return {key: _copy_as_dicts(value) for key, value in values.items()}
    return values


def _apply_override(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    """Set `dotted_key` in `values`. A non-empty mapping `value` is merged into an existing dict."""
    *parent_keys, leaf_key = dotted_key.split(".")
    for parent_key in parent_keys:
        if not isinstance(values.get(parent_key), dict):
            values[parent_key] = {}
        values = values[parent_key]
    if isinstance(value, Mapping) and value and isinstance(values.get(leaf_key), dict):
        values[leaf_key] |= _copy_as_dicts(value)
    else:
        values[leaf_key] = _copy_as_dicts(value)
