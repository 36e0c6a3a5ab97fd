"""Detects the format of one manifest file, and calls its reader."""

import posixpath

import pyarrow as pa
import pyarrow.parquet as pq

from raytrainer.data.manifests.arrow import read_parquet
from raytrainer.data.manifests.columns import find_columns
from raytrainer.data.manifests.context import ReadContext, format_names
from raytrainer.data.manifests.conversion import convert_to_rows
from raytrainer.data.manifests.delimited import read_delimited
from raytrainer.data.manifests.directory import build_audio_rows, has_audio_suffix
from raytrainer.data.manifests.json_formats import read_json
from raytrainer.data.manifests.kaldi import read_kaldi
from raytrainer.data.manifests.label_validation import MULTILABEL_HINT
from raytrainer.data.manifests.rttm import read_rttm
from raytrainer.data.manifests.schema import RawManifest
from raytrainer.data.manifests.spreadsheet import SPREADSHEET_SUFFIXES, read_spreadsheet
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

_LEGACY_SUFFIXES = (
    *(".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson"),
    *(".parquet", ".rttm", "wav.scp"),
)
MANIFEST_SUFFIXES = (*_LEGACY_SUFFIXES, ".lst", *SPREADSHEET_SUFFIXES)


def has_manifest_suffix(path: str, context: ReadContext) -> bool:
    return path.lower().endswith(_LEGACY_SUFFIXES if context.is_legacy else MANIFEST_SUFFIXES)


def read_file(file: StoragePath, context: ReadContext) -> pa.Table:
    """Return the rows of the manifest `file`, or one row if it is an audio file."""
    suffix = posixpath.splitext(file.name)[1].lower()
    is_headerless_table = context.options.column_names and not has_audio_suffix(file.url)
    if not has_manifest_suffix(file.url, context) and not (
        is_headerless_table and context.labelled
    ):
        if context.labelled and not has_audio_suffix(file.url):
            raise InputError(
                f"{file} is not a manifest: its name must end in {', '.join(MANIFEST_SUFFIXES)}."
            )
        return build_audio_rows([file.url], labels=[None])
    if suffix == ".scp":
        raw, file = read_kaldi(file.parent, context)
    elif suffix == ".rttm":
        raw = read_rttm(file, context)
    elif suffix == ".parquet":
        raw = read_parquet(file, context.is_legacy)
        _inspect_nested_columns(raw, file, context)
    elif suffix in SPREADSHEET_SUFFIXES:
        raw = read_spreadsheet(file, context)
    elif "json" in suffix:
        raw = read_json(file, context)
    else:
        raw = read_delimited(file, context)
    return convert_to_rows(raw, file, context)


def _inspect_nested_columns(raw: RawManifest, file: StoragePath, context: ReadContext) -> None:
    """Report the columns of `file` that `read_parquet` omits, or raise if one is the label."""
    with file.open() as stream:
        schema = pq.read_schema(stream)
    names = [name for name in schema.names if name not in raw.table.column_names]
    for name in find_columns("label", schema.names, context.options):
        if name in names and context.labelled and not context.is_legacy:
            raise InputError(
                f"{file}: the label column '{name}' has type {schema.field(name).type}. "
                f"{MULTILABEL_HINT}"
            )
    if names:
        context.report.add_ignored(file, f"the nested columns {format_names(names)}")
