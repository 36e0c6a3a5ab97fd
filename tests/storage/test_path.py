import errno
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raytrainer import InputError
from raytrainer.storage import StoragePath


def test_file_operations_match_on_disk_and_s3(directory):
    for name, data in {"a": b"1", "ab/c d#1.wav": b"22", "ab/e/f": b""}.items():
        (directory / name).write_bytes(data)
        assert (directory / name).read_bytes() == (directory / name).open().read() == data
    assert directory.list_files() == ["a", "ab/c d#1.wav", "ab/e/f"]
    assert {name: bool(file_stat) for name, file_stat in directory.list_directory().items()} == {
        "a": True,
        "ab": False,
    }
    assert (directory / "a").list_directory() == (directory / "missing").list_directory() == {}
    assert (directory / "ab").stat() is (directory / "missing").read_json() is None
    assert [match.name for match in (directory / "*/*.wav").glob()] == ["c d#1.wav"]
    old_version = (directory / "a").stat().version
    (directory / "a").write_bytes(b"2")
    assert (directory / "a").stat().version != old_version
    (directory / "a").remove()
    assert (directory / "a").stat() is None


def test_local_listing_follows_symlinks_and_glob_skips_hidden_files(tmp_path):
    corpus = StoragePath(str(tmp_path / "corpus"))
    for path in ("corpus/a.wav", "corpus/.hidden.wav", "external/b.wav"):
        StoragePath(str(tmp_path / path)).write_bytes(b"")
    (tmp_path / "corpus/linked").symlink_to(tmp_path / "external")
    (tmp_path / "corpus/cycle").symlink_to(tmp_path)
    assert corpus.list_files() == [".hidden.wav", "a.wav", "linked/b.wav"]
    assert [match.name for match in (corpus / "*.wav").glob()] == ["a.wav"]


def test_large_files_are_written_in_parts_and_read_by_seeking(directory):
    data = bytearray(np.random.default_rng(0).bytes(70 * 2**20))
    (directory / "large").write_bytes(data)
    assert b"".join((directory / "large").iter_chunks()) == data
    with (directory / "large").open() as file:
        file.seek(-5, io.SEEK_END)
        assert file.read() == data[-5:]


def test_exactly_one_concurrent_exclusive_create_succeeds(directory):
    with ThreadPoolExecutor(8) as pool:
        succeeded = list(
            pool.map(lambda index: (directory / "lease").create_exclusive(b"%d" % index), range(8))
        )
    assert succeeded.count(True) == 1
    assert (directory / "lease").read_bytes() == b"%d" % succeeded.index(True)


def test_glob_on_s3_matches_the_local_glob(s3_directory, tmp_path):
    local_directory = StoragePath(str(tmp_path))
    for name in ("a.wav", "a/b.wav", "a/c/d.wav", "ab/c/e.txt", "b/x y+.wav"):
        for root in (s3_directory, local_directory):
            (root / name).write_bytes(b"")
    patterns = "* a* a/* */* */*.wav ?/c/* [ab]/*.wav **/*.wav a/**/*.wav **/c a a.wav z z* a.wav/*"
    for pattern in patterns.split():
        actual, expected = (
            [match.url.removeprefix(root.url) for match in (root / pattern).glob()]
            for root in (s3_directory, local_directory)
        )
        assert actual == expected, pattern


@pytest.mark.parametrize("size", [0, 3, 8 * 2**20, 8 * 2**20 + 1])
def test_uploaded_file_downloads_unchanged(directory, tmp_path_factory, size):
    source = tmp_path_factory.mktemp("source") / "file"
    source.write_bytes(np.random.default_rng(size).bytes(size))
    assert (directory / "a/file").upload_file(source) is directory.is_remote
    assert directory.list_files() == ["a/file"]
    with (directory / "a").open_local_directory("file") as local_directory:
        assert (local_directory / "file").read_bytes() == source.read_bytes()


def test_download_of_a_missing_object_is_not_a_write_error(s3_directory):
    with pytest.raises(FileNotFoundError), s3_directory.open_local_directory("missing"):
        pass


def test_removal_deletes_only_partial_files(directory):
    for name in (".0.raytrainer-partial", "a/.1.raytrainer-partial", "a/file", ".hidden"):
        (directory / name).write_bytes(b"1")
    directory.remove_partial_writes()
    (directory / "missing").remove_partial_writes()
    assert directory.list_files() == [".hidden", "a/file"]


def test_removal_does_not_follow_symlinks(tmp_path):
    external_file = StoragePath(str(tmp_path / "external/.0.raytrainer-partial"))
    external_file.write_bytes(b"1")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/link").symlink_to(tmp_path / "external")
    StoragePath(str(tmp_path / "run")).remove_partial_writes()
    assert external_file.stat()


@pytest.mark.parametrize("method", ["write_bytes", "create_exclusive"])
def test_local_write_survives_concurrent_removal(tmp_path, monkeypatch, method):
    directory = StoragePath(str(tmp_path))

    def remove_once(descriptor):
        monkeypatch.undo()
        directory.remove_partial_writes()

    monkeypatch.setattr(os, "fsync", remove_once)
    getattr(directory / "file", method)(b"1")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"file": b"1"}


def test_killed_exclusive_create_leaves_no_file(tmp_path):
    program = (
        "import os, sys; from raytrainer.storage import StoragePath; "
        "os.fsync = lambda _: os._exit(9); StoragePath(sys.argv[1]).create_exclusive(b'1')"
    )
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "lease"]).returncode == 9
    assert not (tmp_path / "lease").exists()


def test_exclusive_create_works_without_hard_links(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse_link)
    file = StoragePath(str(tmp_path / "lease"))
    assert [file.create_exclusive(data) for data in (b"1", b"2")] == [True, False]
    assert file.parent.list_files() == ["lease"]


@pytest.mark.parametrize("url", ["gs://bucket/x", "s3://key:hunter2@bucket/x", "s3://"])
def test_unsupported_uris_are_rejected_without_leaking_credentials(url):
    with pytest.raises(InputError) as error_info:
        StoragePath.parse(url)
    assert "hunter2" not in str(error_info.value)
