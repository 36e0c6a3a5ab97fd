"""Inspects the files beside a corpus's audio: split lists are used, label sheets are reported."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raytrainer.config import OFF, ReadingConfig
from raytrainer.data.manifests.audio_index import AudioIndex
from raytrainer.data.manifests.columns import find_columns
from raytrainer.data.manifests.context import ReadContext
from raytrainer.data.manifests.directory import has_audio_suffix
from raytrainer.data.manifests.files import MANIFEST_SUFFIXES, read_file
from raytrainer.data.manifests.predictions import is_prediction_table
from raytrainer.data.manifests.split_names import guess_split, has_several_splits, set_splits
from raytrainer.data.manifests.spreadsheet import SPREADSHEET_SUFFIXES, read_sheets_as_csv
from raytrainer.data.manifests.text import iter_lines, open_text
from raytrainer.data.manifests.values import SAMPLE_ROW_COUNT, map_values, split_words
from raytrainer.errors import InputError
from raytrainer.storage import StoragePath

SPLIT_LIST_SUFFIXES = (".txt", ".lst", ".list")
SHEET_SUFFIXES = (*MANIFEST_SUFFIXES, ".list", ".tab", ".dat", ".arff", ".yaml", ".yml")
MAX_INSPECTED_FILES = 100
_MAX_INSPECTED_BYTES = 2**18
_MAX_WORDS_IN_ROW = 12
_CELL_SEPARATOR_PATTERN = re.compile(r"""[,;\t|"':{}\[\]\r\n]+""")  # of any table format
_DOCUMENT_WORDS = {"readme", "license", "licence", "trans", "transcript", "transcripts", "prompts"}


def apply_split_lists(
    rows: pa.Table, root: StoragePath, other_paths: Sequence[str], context: ReadContext
) -> tuple[pa.Table, list[str]]:
    """Set the splits of `rows` from lists such as `testing_list.txt` among `other_paths`.

    Unlisted files are for training, unless there is a list for that. Also returns the used lists.
    """
    split_by_list = {
        path: split
        for path in other_paths
        if path.lower().endswith(SPLIT_LIST_SUFFIXES)
        and (split := guess_split(posixpath.basename(path)))
    }
    if not split_by_list or len(split_by_list) > MAX_INSPECTED_FILES:  # or they are transcripts
        return rows, []
    prefix = (root / "").url
    urls = {url.removeprefix(prefix): url for url in rows["audio"].unique().drop_null().to_pylist()}
    index = AudioIndex(urls)
    list_by_url: dict[str, str] = {}
    for path, split in split_by_list.items():
        for entry in _read_list(root / path, index):
            for match in [entry] if entry in urls else index.find_matches(entry)[0]:
                other_path = list_by_url.setdefault(urls[match], path)
                if split_by_list[other_path] != split:
                    raise InputError(
                        f"{root / match} is in both {other_path} and {path}. Correct the lists, or "
                        "set data.split_column=off to ignore them."
                    )
    used_lists = sorted(set(list_by_url.values()))
    if not used_lists:
        _require_no_group_list(rows, root, list(split_by_list), urls)
        return rows, []
    splits = {url: split_by_list[path] for url, path in list_by_url.items()}
    default_name = "unlisted" if "train" in splits.values() else "train"
    names = pc.fill_null(map_values(rows["audio"], splits, pa.string()), default_name)
    return set_splits(rows, names, " and ".join(used_lists), context), used_lists


def get_group_names(rows: pa.Table, audio_paths: Iterable[str]) -> set[str]:
    """Return the speakers of `rows`, and the directories and name prefixes of `audio_paths`."""
    groups = set(rows["speaker"].unique().drop_null().to_pylist())
    for path in audio_paths:
        *directories, file_name = path.split("/")
        groups.update(directories, re.split(r"[_\-]", file_name)[:-1])
    return groups


def _require_no_group_list(
    rows: pa.Table, root: StoragePath, lists: list[str], audio_paths: Iterable[str]
) -> None:
    """Raise `InputError` if one of `lists` names speakers or directories instead of files."""
    groups = get_group_names(rows, audio_paths)
    for path in lists:
        entries = read_file_start(root / path).split()
        if 2 * sum(entry in groups for entry in entries) > len(entries):
            raise InputError(
                f"{root / path} assigns speakers or directories to a split, but a split list must "
                "name audio files. List those, or set data.split_column=off to ignore it."
            )


def _read_list(file: StoragePath, index: AudioIndex) -> list[str]:
    """Return the lines of `file` if it is a list of audio files, judging by its beginning."""
    if not any(index.has_name(get_file_name(line)) for line in read_file_start(file).splitlines()):
        return []
    with open_text(file) as text:
        lines = (line.strip().replace("\\", "/") for line in iter_lines(text, file))
        return [line.removeprefix("./") for line in lines if line]


def find_label_sheets(
    root: StoragePath, audio_paths: Sequence[str], other_paths: Sequence[str], context: ReadContext
) -> list[str]:
    """Return those of `other_paths` that name `audio_paths`, with labels or splits."""
    candidates = [path for path in other_paths if path.lower().endswith(SHEET_SUFFIXES)]
    if not candidates:
        return []
    index = AudioIndex(audio_paths)
    directories = set(map(posixpath.dirname, audio_paths))
    directory_words = {word for name in directories for word in name.replace("/", " ").split()}
    candidates = [
        path
        for path in sorted(candidates, key=lambda path: path.count("/"))
        # A file with the stem of an audio file describes only that file.
        if not index.has_name(stem := posixpath.splitext(posixpath.basename(path))[0])
        and not _DOCUMENT_WORDS & set(split_words(stem))
    ]
    return [
        path
        for path in candidates[:MAX_INSPECTED_FILES]
        if _is_label_sheet(root / path, index, directory_words, context.options)
        and not is_prediction_table(root / path)
    ]


def is_redundant_sheet(file: StoragePath, rows: pa.Table) -> bool:
    """Return whether the manifest `file` only repeats the labels and splits of `rows`."""
    try:
        sheet = read_file(file, ReadContext(ReadingConfig(), labelled=True))
    except InputError:
        return False
    matches = rows.take(pc.index_in(sheet["audio"], rows["audio"].combine_chunks()))
    if guess_split(file.name) and matches["split"].null_count:
        return False
    return all(
        sheet[name].null_count == len(sheet) or sheet[name].equals(matches[name])
        for name in ("label", "split", "speaker", "start", "channel")
    )


def _is_label_sheet(
    file: StoragePath, index: AudioIndex, directory_words: set[str], options: ReadingConfig
) -> bool:
    def is_audio_name(cell: str) -> bool:
        name = get_file_name(cell)
        return index.has_name(name) and not (name.isdigit() and len(name) < 4)

    cells: list[str] = []
    for cell in _CELL_SEPARATOR_PATTERN.split(read_file_start(file)):
        words = cell.split()
        is_row = len(words) <= _MAX_WORDS_IN_ROW and any(map(is_audio_name, words))
        # `1 angry/a.wav` is a row, but `very angry/a.wav` is a path.
        has_prefix = len(words) == 2 and words[0].isalnum() and words[0] not in directory_words
        has_prefix = has_prefix and "/" in words[1]
        cells += words if is_row and (has_prefix or not is_audio_name(cell)) else [cell.strip()]
    audio_count = len(set(filter(is_audio_name, cells)))
    if audio_count < 2:
        return False
    counts = Counter(cell for cell in cells if cell and not is_audio_name(cell))
    mention_count = sum(map(is_audio_name, cells))
    # Labels recur, unlike transcripts and checksums, but not in every row, unlike JSON keys.
    recurring_count = sum(
        count
        for cell, count in counts.items()
        if 1 < count < mention_count and not re.fullmatch(r"\d+\.\d+", cell)
    )
    return bool(
        2 * recurring_count >= mention_count
        or find_columns("label", cells[:50], options)
        or (options.split_column != OFF and has_split_names(file, options))
    )


def has_split_names(file: StoragePath, options: ReadingConfig) -> bool:
    """Return whether the table `file` is named after a split, or has the names of several."""
    cells = set(_CELL_SEPARATOR_PATTERN.split(read_file_start(file)))
    words = {word for cell in cells for word in cell.split() if not has_audio_suffix(word)}
    has_split_name = guess_split(file.name) or {"split", "partition"} & set(split_words(file.name))
    return bool(has_split_name) or has_several_splits(words, options)


def get_file_name(path: str) -> str:
    return path.strip().replace("\\", "/").rpartition("/")[2]


def read_file_start(file: StoragePath) -> str:
    """Return the beginning of `file` as text, or "" if it is an unreadable binary table."""
    try:
        if file.name.lower().endswith(SPREADSHEET_SUFFIXES):
            sheets = read_sheets_as_csv(file).values()
            return "".join(line for lines in sheets for line in lines[:SAMPLE_ROW_COUNT])
        with file.open() as stream:
            if not file.name.lower().endswith(".parquet"):
                # NULs are removed, so that names are also found in UTF-16.
                content = stream.read(_MAX_INSPECTED_BYTES).replace(b"\0", b"")
                return content.decode("utf-8-sig", errors="replace")
            parquet = pq.ParquetFile(stream)
            names = [
                field.name for field in parquet.schema_arrow if not pa.types.is_nested(field.type)
            ]
            batch = next(parquet.iter_batches(SAMPLE_ROW_COUNT, columns=names), None)
            return str(batch.to_pydict())[:_MAX_INSPECTED_BYTES] if batch else ""
    except (InputError, pa.ArrowException, IsADirectoryError):
        return ""
