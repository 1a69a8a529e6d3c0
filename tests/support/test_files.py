"""Files are replaced whole and keep their permissions, and no header makes loading allocate at will."""

import contextlib
import io
import multiprocessing
import os
import stat
import time
import zipfile

import numpy as np
import pytest

from pennylane_qntk.results import archive
from pennylane_qntk.support import files

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-?threaded")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and processes")


def write(path, content=b"new", *permissions):
    with files.replacing(path, *permissions) as file:
        file.write(content)


def drafts(folder):
    return sorted(folder.glob(".*draft"))


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o444])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    write(path := tmp_path / "a", b"old", 0o600)
    assert mode_of(path) == 0o600
    path.chmod(mode)
    with files.replacing(path) as file:
        assert [mode_of(draft) for draft in drafts(tmp_path)] == [mode]
        file.write(b"new")
    assert (mode_of(path), path.read_bytes()) == (mode, b"new")


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs to give a file to any group")
def test_the_group_is_kept_or_loses_its_rights(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    write(path := tmp_path / "a")
    os.chown(path, -1, 4321)
    path.chmod(0o664)
    write(path)
    assert (path.stat().st_gid, mode_of(path)) == (4321, 0o664)
    monkeypatch.setattr(os, "chown", refuse)
    write(path)
    assert mode_of(path) == 0o644


@posix_only
def test_only_regular_files_are_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        write(tmp_path)


@contextlib.contextmanager
def writer_that_is_killed_afterwards(path):
    context = multiprocessing.get_context("fork")
    started = context.Event()

    def stall():
        with files.replacing(path):
            started.set()
            time.sleep(300)

    writer = context.Process(target=stall)
    writer.start()
    try:
        assert started.wait(60)
        yield
    finally:
        writer.kill()
        writer.join()


@posix_only
def test_a_draft_is_removed_only_once_its_writer_is_dead(tmp_path):
    with writer_that_is_killed_afterwards(tmp_path / "a"):
        (draft,) = drafts(tmp_path)
        os.utime(draft, (0, 0))
        write(tmp_path / "a")
        assert drafts(tmp_path) == [draft]
    with files.replacing(tmp_path / "b") as file:
        write(tmp_path / "b")
        file.write(b"last")
    assert (drafts(tmp_path), (tmp_path / "b").read_bytes()) == ([], b"last")


@posix_only
def test_a_draft_from_another_machine_is_removed_only_when_old(tmp_path, monkeypatch):
    with writer_that_is_killed_afterwards(tmp_path / "a"):
        (draft,) = drafts(tmp_path)
    (notes := tmp_path / ".notes.draft").touch()
    os.utime(notes, (0, 0))
    monkeypatch.setattr("platform.node", lambda: "elsewhere")
    write(tmp_path / "a")
    assert drafts(tmp_path) == [draft, notes]
    os.utime(draft, (0, 0))
    write(tmp_path / "a")
    assert drafts(tmp_path) == [notes]


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("<f8", (10**12,)),
        ("<f8", (2**32, 2**32)),
        ("<f8", (3,)),
        ("<f8", (-1,)),
        ("<U0", (10**12,)),
        ("<U99999999", (4,)),
    ],
)
def test_a_shape_that_does_not_match_its_bytes_is_damage(dtype, shape, compression, tmp_path, monkeypatch):
    archive.write(tmp_path / "good", "Report", [np.ones(4)])
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    with (
        zipfile.ZipFile(tmp_path / "good") as good,
        zipfile.ZipFile(tmp_path / "bad", "w", compression) as bad,
    ):
        bad.writestr("header.json", good.read("header.json"))
        bad.writestr("0.npy", header.getvalue() + bytes(32))
        bad.getinfo("0.npy").file_size = 10**13  # the zip's own claim is no better
    monkeypatch.setattr(np.lib.format, "read_array", lambda *_, **__: pytest.fail("It would allocate."))
    with pytest.raises(ValueError, match=r"bad is damaged.*holds 32 bytes"):
        archive.read(tmp_path / "bad")


def test_arrays_of_any_layout_pass_the_size_check(tmp_path):
    arrays = [np.empty((0, 3)), np.array(2.0), np.ones((3, 2), complex).T, np.ones(3, bool)]
    archive.write(tmp_path / "a", "Report", arrays)
    for loaded, saved in zip(archive.read(tmp_path / "a")[1], arrays, strict=True):
        np.testing.assert_array_equal(loaded, saved, strict=True)
