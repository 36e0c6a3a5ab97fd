"""The base class of config sections: it rejects unknown keys and reports errors by dotted key."""

import difflib
from collections.abc import Iterator
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from raytrainer.errors import InputError, format_error_list

OFF = "off"
# What `off` means for the keys where None selects the encoder's value, or detects a column.
_OFF_VALUES = {
    **dict.fromkeys(("layerdrop", "dropout", "time_mask"), 0),
    **{f"{field}_column": OFF for field in ("speaker", "split", "start", "end", "channel")},
}
_MIN_KEY_SIMILARITY = 0.7


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @classmethod
    def parse_values(cls, values: Any, source_name: str = "The settings") -> Self:
        """Validate `values`, or raise an `InputError` that lists the errors in `source_name`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            messages = _format_validation_errors(error, [key for key, _ in cls.iter_keys()])
            raise InputError(format_error_list(f"{source_name} cannot be used", messages)) from None

    @classmethod
    def iter_keys(cls, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
        """Yield (`prefix` + dotted key, field) for every setting and subsection, depth first."""
        for name, field in cls.model_fields.items():
            yield prefix + name, field
            if subsection := _get_section_class(field):
                yield from subsection.iter_keys(f"{prefix}{name}.")

    @model_validator(mode="before")
    @classmethod
    def _expand_on_off(cls, values: Any) -> Any:
        """Replace `on` with a subsection's defaults, and `off` with None for an optional key.

        An empty subsection (None in YAML) also gets its defaults, unless it is off by default.
        """
        if not isinstance(values, dict):
            return values
        values = dict(values)
        for key in values.keys() & cls.model_fields.keys():
            field, value = cls.model_fields[key], values[key]
            keyword = str(value).lower() if isinstance(value, str | bool) else None
            selects_defaults = keyword in ("on", "true") or (value is None and field.default)
            if selects_defaults and _get_section_class(field):
                values[key] = {}
            elif keyword in ("off", "false", "none") and field.default is None:
                values[key] = _OFF_VALUES.get(key)
        return values


def _get_section_class(field: FieldInfo) -> type[Section] | None:
    """Return the `Section` subclass in `field`'s annotation, or None if `field` is a setting."""
    for candidate in (field.annotation, *get_args(field.annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Section):
            return candidate
    return None


def _format_validation_errors(error: ValidationError, known_keys: list[str]) -> list[str]:
    """Return one message per invalid key. Errors from the members of a union type are joined."""
    messages = []
    reasons_by_key: dict[str, list[str]] = {}
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"]))
        if detail["type"] == "extra_forbidden":
            messages.append(f"{location}: unknown key. {_suggest_keys(location, known_keys)}")
            continue
        # A location can extend past the config key, with a tuple index or a union member's name.
        enclosing_keys = [key for key in known_keys if f"{location}.".startswith(f"{key}.")]
        key = max(enclosing_keys, key=len, default=location)
        reason = detail["msg"].removeprefix("Input ").removeprefix("Value error, ")
        if detail["type"] == "missing":
            reason = "is required" if key == location else "has too few values"
        elif detail["type"] == "model_type":
            reason = "should be a mapping"
        elif isinstance(detail["input"], str | int | float):
            reason = f"{reason.split(', unable')[0]} (got {str(detail['input'])[:80]!r})"
        reasons_by_key.setdefault(key, []).append(reason)
    for key, reasons in reasons_by_key.items():
        prefix = f"{key}: " if key else ""  # a top-level model validator has no key
        messages.append(prefix + ", or ".join(reasons))
    return messages


def _suggest_keys(unknown_key: str, known_keys: list[str]) -> str:
    """Return a sentence with the similar one of `known_keys`, or else the keys of the section."""
    section, _, name = unknown_key.lower().rpartition(".")
    name = name.replace("-", "_")
    sibling_keys = [key for key in known_keys if key.rpartition(".")[0] == section]
    # Later keys take precedence, so a name in the same section wins.
    key_by_name = {key.rpartition(".")[2]: key for key in (*reversed(known_keys), *sibling_keys)}
    sibling_names = [key.rpartition(".")[2] for key in sibling_keys]
    matches = (
        difflib.get_close_matches(name, key_by_name, n=1, cutoff=0.9)
        or difflib.get_close_matches(name, sibling_names, n=1, cutoff=_MIN_KEY_SIMILARITY)
        or [other for other in sibling_names if other.startswith(f"{name}_")]
    )
    if matches:
        return f"Did you mean {key_by_name[matches[0]]}?"
    return f"The keys {f'of {section} ' if section else ''}are: {', '.join(sibling_names)}."
