"""The cache never serves another version's kernels, however roicomp is installed or upgraded.

Each test has a private copy of the packages, whose second version differs in one constant.
"""

import compileall
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import roicomp as rc
import roicomp_dialects
from roicomp.runtime.installation import xdsl_release

LOAD = """
import sys
from roicomp.runtime import cache
from roicomp.runtime.abi import Binary

def load(key="key", meanwhile=lambda: None):
    def build():
        meanwhile()
        print("built")
        return Binary.from_bytes(open("relu.bin", "rb").read())

    cache.load_kernel(key, build)
"""
UPGRADE = """
def upgrade(path="site/roicomp/passes/loops/tile.py"):
    with open(path, "a") as file:
        file.write("VERSION = 2\\n")
"""
HIDE_FILES = """
import importlib.machinery, sys

class Importer:
    def find_spec(self, name, path, target=None):
        if name.startswith("roicomp") and (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            spec.origin += ".missing"
            return spec

sys.meta_path.insert(0, Importer())
"""


@pytest.fixture(scope="module")
def binary():
    return rc.jit(rc.relu).lower(rc.Spec([None])).binary().to_bytes()


@pytest.fixture
def site(tmp_path, binary):
    for package in (rc, roicomp_dialects):
        shutil.copytree(Path(package.__file__).parent, tmp_path / "site" / package.__name__)
    (tmp_path / "relu.bin").write_bytes(binary)
    return tmp_path / "site"


@pytest.fixture
def builds(site):
    """Runs code in a new process, and counts the kernels that it could not load."""

    def run(code="load()", first="", path=site):
        variables = {"PYTHONPATH": str(path), "ROICOMP_CACHE_DIR": "cache", "OPENBLAS_NUM_THREADS": "1"}
        script = "\n".join([UPGRADE, first, LOAD, code, "assert 'xdsl' not in sys.modules"])
        command = [sys.executable, "-P", "-c", script]
        return subprocess.check_output(command, cwd=site.parent, env=os.environ | variables).count(b"built")

    return run


def upgrade(site):
    with (site / "roicomp/passes/loops/tile.py").open("a") as file:
        file.write("VERSION = 2\n")


def without_source(site):
    copy = site.with_name("bytecode")
    shutil.copytree(site, copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    compileall.compile_dir(copy, quiet=1, legacy=True)
    for source in list(copy.rglob("*.py")):
        source.unlink()
    return copy


def zipped(site):
    return shutil.make_archive(str(site), "zip", site)


@pytest.mark.parametrize("pack", [zipped, without_source])
def test_a_packed_installation(site, builds, pack):
    path = pack(site)
    assert [builds(path=path), builds(path=path)] == [1, 0]
    upgrade(site)
    assert builds(path=pack(site)) == 1


def test_a_frozen_program(site, builds):
    frozen = f"{HIDE_FILES}\nsys.frozen, sys.executable = True, 'program'"
    for version, expected in [("1", 1), ("1", 0), ("2", 1)]:
        site.with_name("program").write_text(version)
        assert builds(first=frozen) == expected


def test_code_from_nowhere_is_not_cached(site, builds):
    assert builds(first=HIDE_FILES) == 1
    assert not site.with_name("cache").exists()


def test_a_copy_of_an_installation_shares_its_kernels(site, builds):
    assert [builds(), builds(path=shutil.copytree(site, site.with_name("copy")))] == [1, 0]


def test_an_upgrade_during_a_compile_stores_nothing_even_if_it_is_undone(site, builds):
    undone = """
def there_and_back():
    import os, pathlib
    path = pathlib.Path("site/roicomp/passes/loops/tile.py")
    text, status = path.read_bytes(), path.stat()
    upgrade()
    path.write_bytes(text)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

load(meanwhile=there_and_back)
"""
    assert builds(undone) == 1
    assert not site.with_name("cache").exists()


@pytest.mark.parametrize(
    ("package", "changed"),
    [("roicomp", "roicomp/errors.py"), ("roicomp_dialects", "roicomp_dialects/syntax.py")],
)
def test_a_process_from_before_an_upgrade_neither_reads_nor_writes(site, builds, package, changed):
    first = f"""
import subprocess, sys, time, {package}
time.sleep(0.02)  # files are stamped by a coarse clock
upgrade("site/{changed}")
subprocess.run([sys.executable, "-P", "-c", {LOAD + "load()"!r}], check=True)
"""
    assert builds("load(); load('another')", first) == 3
    assert len(list(site.with_name("cache").iterdir())) == 1


def test_the_release_of_xdsl_is_that_of_its_metadata():
    assert xdsl_release() == f"xdsl-{importlib.metadata.version('xdsl')}.dist-info"
