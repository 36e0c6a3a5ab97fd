"""A size-limited YAML parser that leaves scalars as strings, for the config schema to convert.

PyYAML's implicit typing would parse `1e-4` as a string, the label `no` as False and `007` as 7.
"""

from typing import Any

import yaml

from raytrainer.errors import InputError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases expanded


class _StringScalarLoader(yaml.SafeLoader):
    """Resolves only null and merge keys implicitly, and rejects duplicate keys."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [
            (tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))
        ]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                problem = f"duplicate key '{key.value}'"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen_keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, source_name: str, loader: Any = _StringScalarLoader) -> Any:
    """Parse the single YAML document in `text` with the PyYAML class `loader`.

    Returns None if there is no document. Raises an `InputError` that names `source_name` if `text`
    is invalid or exceeds a limit.
    """
    if len(text) > MAX_BYTES:
        raise InputError(f"{source_name} is larger than {MAX_BYTES:,} bytes, the limit for YAML.")
    try:
        _check_limits(text, source_name)
        documents = [document for document in yaml.load_all(text, loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{source_name}{line}: not plain YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source_name} is not plain YAML in UTF-8: {error}") from None
    if len(documents) > 1:
        raise InputError(f"{source_name} contains {len(documents)} YAML documents; expected one.")
    return documents[0] if documents else None


def _check_limits(text: str | bytes, source_name: str) -> None:
    """Enforce `MAX_DEPTH` and `MAX_VALUES` on the parser's events, before any object is built."""
    value_count = 0
    open_collections: list[tuple[str | None, int]] = []  # (anchor, value_count at its start)
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, yaml.BaseLoader):
        if isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        else:
            value_count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = MAX_VALUES  # a recursive alias has no finite size
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{source_name} is nested more than {MAX_DEPTH} levels deep.")
        if value_count > MAX_VALUES:
            raise InputError(
                f"{source_name} has more than {MAX_VALUES:,} values, aliases included."
            )
