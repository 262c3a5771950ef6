"""The kernel cache on disk: private, bounded, shared among processes, and never a reason to fail."""

import errno
import multiprocessing
import os
import stat
import sys
import tempfile

import numpy as np
import pytest

import roicomp as rc
from roicomp.runtime import cache
from roicomp.workbench.cli import main
from tests.children import finish, start

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="needs root")


@pytest.fixture(scope="module")
def binary():
    return rc.jit(rc.relu).lower(rc.Spec([None])).binary()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ROICOMP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(binary, folder):
    """Loads and runs a kernel as a new process would, and says whether it had to be built."""

    def load(key="key"):
        built = []
        cache._slot.cache_clear()
        kernel = cache.load_kernel(key, lambda: built.append(key) or binary)
        assert kernel(np.array([-1, 2], "float32")).tolist() == [0, 2]
        return bool(built)

    return load


DAMAGE = {
    "emptied": lambda data: b"",
    "cut short": lambda data: data[:-100],
    "zeroed": lambda data: bytes(len(data)),
    "one bit": lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(compiles, damage):
    assert [compiles(), compiles()] == [True, False]
    (entry,) = cache.entries()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert [compiles(), compiles()] == [True, False]


def test_an_entry_under_another_name_is_not_run(compiles):
    compiles("first")
    (first,) = cache.entries()
    compiles("second")
    (second,) = set(cache.entries()) - {first}
    second.write_bytes(first.read_bytes())
    assert compiles("second")


def test_a_file_in_place_of_the_folder(compiles, folder):
    folder.write_text("not a folder")
    assert [compiles(), compiles()] == [True, True]


def test_a_folder_in_place_of_an_entry(compiles):
    compiles()
    (entry,) = cache.entries()
    entry.unlink()
    entry.mkdir()
    assert compiles()
    assert cache.entries() == [entry]


def test_a_read_only_folder_is_still_read(compiles, monkeypatch):
    def refuse(*args, **options):  # since permissions do not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    compiles("old")
    monkeypatch.setattr(cache.os, "open", refuse)
    assert [compiles("old"), compiles("new"), compiles("new")] == [False, True, True]


@posix
def test_a_write_that_finds_no_room_leaves_nothing(folder):
    def body():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        print(rc.relu(np.array([-1, 2], "float32")))

    assert finish(start(body, PYTHONDONTWRITEBYTECODE=1)) == "[0. 2.]\n"
    assert list(folder.iterdir()) == []


def modes_with_no_umask(compiles):
    previous = os.umask(0)
    try:
        compiles()
    finally:
        os.umask(previous)
    return [stat.S_IMODE(path.stat().st_mode) for path in (cache.cache_directory(), *cache.entries())]


@posix
def test_a_users_cache_is_private(compiles, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 4321)
    assert modes_with_no_umask(compiles) == [0o700, 0o600]
    if os.geteuid() == 0:
        os.chown(cache.entries()[0], 1234, -1)
    assert compiles(), "the entry is another user's"


@as_root
def test_roots_default_cache_is_private(compiles, tmp_path, monkeypatch):
    monkeypatch.delenv("ROICOMP_CACHE_DIR")
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda name: tmp_path / name)
    assert modes_with_no_umask(compiles) == [0o700, 0o600]


@as_root
@pytest.mark.parametrize("change", [None, "writable", "linked"])
def test_what_root_baked_serves_another_user(compiles, monkeypatch, change):
    with tempfile.TemporaryDirectory() as image:
        os.chmod(image, 0o755)
        monkeypatch.setenv("ROICOMP_CACHE_DIR", f"{image}/cache")
        assert modes_with_no_umask(compiles) == [0o755, 0o644]
        (entry,) = cache.entries()
        if change == "writable":
            entry.chmod(0o664)
        elif change == "linked":
            entry.symlink_to(entry.rename(f"{image}/elsewhere"))
            os.lchown(entry, 1234, -1)
        monkeypatch.setattr(cache.installation, "is_unchanged", lambda: True)  # the source may be private

        def as_nobody():
            os.setuid(65534)
            sys.exit([compiles(), compiles("new"), compiles("new")] != [change is not None, True, True])

        child = multiprocessing.get_context("fork").Process(target=as_nobody)
        child.start()
        child.join()
        assert child.exitcode == 0 and cache.entries() == [entry]


def test_the_oldest_entries_make_room_and_other_files_stay(compiles, folder, monkeypatch):
    compiles("0")
    (folder / "notes.txt").write_bytes(bytes(10**5))
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * cache.entries()[0].stat().st_size)
    for key in "1234":
        for entry in cache.entries():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        compiles(key)
    assert len(cache.entries()) == 3 and (folder / "notes.txt").exists()
    assert [compiles(key) for key in "4321"] == [False, False, False, True]


@posix
def test_eight_processes_compile_the_same_kernel(folder):
    def body():
        import multiprocessing

        import roicomp.compiler.driver  # noqa: F401  (once, not eight times)

        context = multiprocessing.get_context("fork")
        together = context.Barrier(8)

        def work():
            together.wait()
            assert rc.relu(np.array([-1, 2], "float32")).tolist() == [0, 2]

        workers = [context.Process(target=work) for _ in range(8)]
        for step in ("start", "join"):
            for worker in workers:
                getattr(worker, step)()
        assert [worker.exitcode for worker in workers] == [0] * 8

    finish(start(body))
    (entry,) = folder.iterdir()
    assert cache._read(entry) is not None


@posix
def test_a_user_with_no_home_folder(compiles, tmp_path, monkeypatch, capsys):
    for name in ("HOME", "XDG_CACHE_HOME", "ROICOMP_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert [compiles(), compiles()] == [True, True]
    for action in ("info", "clear"):
        assert main(["cache", action]) == 0
        assert "set ROICOMP_CACHE_DIR" in capsys.readouterr().out
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", lambda name: f"~/.cache/{name}")
    assert compiles() and not list(tmp_path.iterdir())
