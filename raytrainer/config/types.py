"""The annotated types of config values, with their conversions and checks."""

import os
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

T = TypeVar("T")


def _normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _check_range_order(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if bounds[0] > bounds[1]:
        raise ValueError("should have the lower bound first")
    return bounds


def _expand_scalar_to_range(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


def _convert_pathlike(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_sources(value: Any) -> list[Any]:
    """Normalize `value` to a list of path strings and in-memory tables."""
    items = value if isinstance(value, list | tuple) else [value]
    sources = [_convert_pathlike(item) for item in items]
    for source in sources:
        is_table = hasattr(source, "__arrow_c_stream__") or hasattr(source, "with_format")
        if not is_table and not (isinstance(source, str) and source):
            raise ValueError("should be a path, a list of paths or, from Python, a table")
    return sources


def _serialize_sources(sources: list[Any]) -> Any:
    """Replace each in-memory table in `sources` with its type name, and unwrap a single source."""
    names = [item if isinstance(item, str) else f"<{type(item).__name__}>" for item in sources]
    return names[0] if len(names) == 1 else names


CaseInsensitive = Annotated[T, BeforeValidator(_normalize_case)]
Range = Annotated[
    tuple[T, T], BeforeValidator(_expand_scalar_to_range), AfterValidator(_check_range_order)
]
Fraction = Annotated[float, Field(ge=0, le=1)]
DropProbability = Annotated[float, Field(ge=0, lt=1)]
PathString = Annotated[str, BeforeValidator(_convert_pathlike), Field(min_length=1)]
DataSources = Annotated[
    list[Any],
    BeforeValidator(_parse_sources),
    Field(min_length=1),
    PlainSerializer(_serialize_sources),
]
WorkerCount = Annotated[int, Field(ge=1, le=1024)]
WorkerRange = Annotated[tuple[WorkerCount, WorkerCount], AfterValidator(_check_range_order)]
Precision = Literal["auto", "bf16", "fp16", "fp32"]
Kernels = Literal["auto", "reference", "fused"]
