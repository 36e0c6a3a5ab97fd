"""Reads the `inputs` of `Classifier.predict`, which can mix arrays with files and tables."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raytrainer.config import ReadingConfig
from raytrainer.data.corpus import Clip
from raytrainer.data.inputs import read_unlabelled_rows
from raytrainer.inference.arrays import is_array_input, is_array_rate_pair, make_clip_from_array

type InputGroup = list[Clip] | pa.Table
"""The clips of consecutive arrays, or the manifest rows of consecutive other inputs."""


def normalize_inputs(inputs: Any) -> list[Any]:
    """Return `inputs` as a list, with path objects converted to strings."""
    is_single_item = is_array_rate_pair(inputs) or not isinstance(inputs, list | tuple | Iterator)
    items = [inputs] if is_single_item else inputs
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def read_inputs(
    items: list[Any], sample_rate: int | None, config: ReadingConfig, one_clip_per_file: bool
) -> list[InputGroup]:
    """Read `items`, in order, without opening audio files. `sample_rate` applies to arrays."""
    return [
        [make_clip_from_array(item, sample_rate) for item in group]
        if are_arrays
        else read_unlabelled_rows(list(group), config, one_clip_per_file)
        for are_arrays, group in itertools.groupby(items, is_array_input)
    ]


def has_optional_channels(groups: list[InputGroup]) -> bool:
    """Return whether some clips of `groups` name a channel, and others do not."""
    tables = [group for group in groups if isinstance(group, pa.Table)]
    channel_count = sum(len(table) - table["channel"].null_count for table in tables)
    return 0 < channel_count < sum(map(len, groups))
