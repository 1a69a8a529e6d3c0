"""The cache of compiled kernels follows every source that they use, and survives damage."""

import importlib
import logging
import os
import subprocess
import sys

import numpy as np
import pytest

from pennylane_qntk.support import numba_cache as jit_cache

SOURCES = {
    "__init__.py": "",
    "unrelated.py": "",
    "constants.py": "OFFSET = 1\n",
    "inner/__init__.py": "",
    "inner/factors.py": "FACTOR = 2\n",
    "inner/routines.py": """
from pennylane_qntk.support.numba_jit import routine
from . import factors
from ..constants import OFFSET

@routine
def line(x):
    return factors.FACTOR * x + OFFSET
""",
    "kernels.py": """
from pennylane_qntk.support.numba_jit import kernel
from toy.inner.routines import line

@kernel
def compute(x):
    return line(x)
""",
}


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """The folder of a small package with one kernel, which computes ``2 x + 1``."""
    for name, text in SOURCES.items():
        (tmp_path / "toy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "toy" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("numba.core.config.CACHE_DIR", str(tmp_path / "cache"))
    yield tmp_path / "toy"
    forget_toy()


def forget_toy():
    jit_cache._read.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "toy"]:
        del sys.modules[name]


def import_afresh():
    forget_toy()
    return importlib.import_module("toy.kernels").compute


def run_afresh(x=10):
    """Return the kernel's result as a new process would, and whether it came from the cache."""
    compute = import_afresh()
    return compute(x), bool(compute.stats.cache_hits)


def cache_files(toy):
    return sorted(path for path in (toy.parent / "cache").rglob("*") if path.is_file())


def test_an_edit_recompiles_exactly_when_the_kernel_can_see_it(toy):
    assert run_afresh() == (21, False)
    (toy / "unrelated.py").write_text("EDITED = True\n")
    assert run_afresh() == (21, True)
    (toy / "constants.py").write_text("OFFSET = 5\n")
    assert run_afresh() == (25, False)
    (toy / "inner/factors.py").write_text("FACTOR = 3\n")
    assert run_afresh() == (35, False)
    assert run_afresh() == (35, True)
    assert len(cache_files(toy)) == 1


def test_an_edit_after_the_import_does_not_label_old_code_as_new(toy):
    compute = import_afresh()
    (toy / "constants.py").write_text("OFFSET = 5\n")
    assert compute(10) == 21
    assert run_afresh() == (25, False)


def test_the_simulator_depends_on_its_tables_and_not_on_the_transforms():
    names = jit_cache.dependencies("pennylane_qntk.engines.simulator.cpu.sweep_loops")
    used = (
        "support.numba_jit",
        "engines.simd.tiles",
        "engines.simd.lanes",
        "engines.simulator.cpu.tables",
        "engines.simulator.cpu.gate_loops",
    )
    assert {f"pennylane_qntk.{name}" for name in used} <= names
    assert not [name for name in names if name == "pennylane_qntk" or "transforms" in name]
    assert "pennylane_qntk.circuits.scalar_functions" in jit_cache.dependencies(
        "pennylane_qntk.engines.simd.chain_loops"
    )


def test_a_module_without_source_is_an_error():
    with pytest.raises(ImportError, match="no source file"):
        jit_cache.source_digest("pennylane_qntk.absent")


@pytest.mark.falls_back("is compiled again")
def test_a_damaged_file_is_rebuilt(toy, caplog):
    caplog.set_level(logging.INFO, "pennylane_qntk")
    run_afresh()
    (path,) = cache_files(toy)
    whole = path.read_bytes()
    places = [0, 40, *np.random.default_rng(0).integers(len(whole), size=3)]
    flipped = [whole[:k] + bytes([whole[k] ^ 1]) + whole[k + 1 :] for k in places]
    for damaged in [b"", whole[:100], whole[:-1], whole[:512] + bytes(1024) + whole[1536:], *flipped]:
        caplog.clear()
        path.write_bytes(damaged)
        assert run_afresh() == (21, False)
        assert f"{path} is damaged" in caplog.text
        assert run_afresh() == (21, True)


@pytest.mark.falls_back("is compiled again")
def test_the_file_of_another_signature_is_not_run(toy):
    run_afresh(10), run_afresh(0.25)
    files = cache_files(toy)
    for path, content in zip(files, [path.read_bytes() for path in files][::-1], strict=True):
        path.write_bytes(content)
    assert (run_afresh(10), run_afresh(0.25)) == ((21, False), (1.5, False))


@pytest.mark.falls_back("is compiled again")
def test_a_full_disk_costs_only_the_cache(toy, monkeypatch, caplog):
    def full(_):
        raise OSError(28, "No space left on device")

    caplog.set_level(logging.INFO, "pennylane_qntk")
    monkeypatch.setattr(os, "fsync", full)
    assert run_afresh() == (21, False)
    assert "No space left" in caplog.text
    assert cache_files(toy) == []


@pytest.mark.falls_back("is compiled again")
def test_kernels_run_without_any_writable_folder(toy, monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert [run_afresh(), run_afresh()] == [(21, False)] * 2


def test_kernels_compile_when_numba_is_switched_off(tmp_path):
    code = """
import numba, numpy as np
from pennylane_qntk.engines.simd import chain_loops as chain_kernels, tiles
from pennylane_qntk.circuits.scalar_functions import SIN
values = np.zeros((1, 1, 4), tiles.PLAIN)
values["value"][0, 0, 0] = 0.5
chain_kernels.evaluate(values, np.array([[SIN, 1, 0, 0, 2, -1]]))
print(values["value"][0, 0, 1, 0], numba.config.DISABLE_JIT)
"""
    environment = {**os.environ, "NUMBA_DISABLE_JIT": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).split()
    assert (float(printed[0]), printed[1]) == (pytest.approx(np.sin(0.5)), "1")
