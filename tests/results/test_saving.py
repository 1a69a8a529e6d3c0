import json
import math
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import pennylane_qntk as pq
from pennylane_qntk.results import archive
from tests.results.examples import EXAMPLES, quartic
from tests.support.models import W, X, Y, qnode, refused

VERSION_1 = Path(__file__).with_name("version_1")


def observed(result):
    """Everything that a user can read from a result."""
    if isinstance(result, pq.Report):
        return result.to_dict()
    if isinstance(result, pq.History):
        names = "loss", "steps", "status", "outputs", "test_outputs", "weights", "eigenvalues"
        return {name: getattr(result, name) for name in names} | {"kernel": result.kernel()}
    times = [0, 1, 40] + [math.inf] * math.isfinite(result.loss_floor)
    names = "eigenvalues", "rank", "loss_floor", "max_learning_rate", "slowest_rate"
    curves = {name: getattr(result, name)(times) for name in ("loss", "train", "test", "weights")}
    return {name: getattr(result, name) for name in names} | curves | {"start": result.weights(0)}


def assert_same(actual, expected, tolerance):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list | tuple):
        assert type(actual).__name__ == type(expected).__name__
        assert getattr(actual, "_fields", None) == getattr(expected, "_fields", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    else:
        assert not isinstance(actual, torch.Tensor)
        expected = np.asarray(expected)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)


def load(path, name):
    return pq.load(path, loss=quartic if name == "own_loss" else None)


def rewritten(path, **changes):
    with zipfile.ZipFile(VERSION_1 / "frozen.qntk") as old, zipfile.ZipFile(path, "w") as new:
        new.writestr("header.json", json.dumps(json.loads(old.read("header.json")) | changes))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    return path


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_result_survives_being_saved_twice(name, tmp_path):
    loaded = result = EXAMPLES[name]()
    for _ in range(2):
        pq.save(loaded, tmp_path / "result")
        loaded = load(str(tmp_path / "result"), name)
    assert_same(observed(loaded), observed(result), 1e-14)
    assert repr(loaded) == repr(result)
    assert os.listdir(tmp_path) == ["result"]


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "report"])
def test_files_of_version_1_still_load(name):
    assert_same(observed(load(VERSION_1 / f"{name}.qntk", name)), observed(EXAMPLES[name]()), 1e-9)


def test_a_report_of_version_1_keeps_the_advice_it_had():
    report = pq.load(VERSION_1 / "report.qntk")
    np.testing.assert_allclose(report.eigenvalues, np.linalg.eigvalsh(pq.qntk(qnode())(X, W))[:0:-1])
    assert (report.n_outputs, report.n_weights, report.loss) == (4, 3, "sum")
    assert report.verdict in repr(report).lower()


def test_shots_and_modules_are_kept(tmp_path):
    for result in (
        pq.train(qnode(shots=100), learning_rate=0.1, steps=2, seed=0)(X, W, y=Y, x_test=X),
        pq.forecast(qnode(shots=100), learning_rate=0.1, seed=0)(X, W, y=Y, x_test=X),
        pq.train(torch.nn.Linear(2, 1), learning_rate=0.1, steps=2)(X, y=Y, x_test=X),
    ):
        pq.save(result, tmp_path / "result")
        assert_same(observed(pq.load(tmp_path / "result")), observed(result), 1e-14)


def test_loading_does_not_import_torch():
    code = "import sys, pennylane_qntk as pq; pq.load(sys.argv[1]).loss(3); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, VERSION_1 / "frozen.qntk"], check=True)


def test_second_derivatives_load_in_any_basis_of_the_modes(tmp_path):
    kind, content = archive.read(VERSION_1 / "dqntk.qntk")
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    for name in ("directions", "derivatives", "test_derivatives"):
        content[name] = np.tensordot(rotation, content[name], 1)
    archive.write(tmp_path / "rotated", kind, content)
    assert_same(observed(pq.load(tmp_path / "rotated")), observed(EXAMPLES["dqntk"]()), 1e-9)


def test_damage_never_gives_other_numbers(tmp_path):
    whole, path = (VERSION_1 / "frozen.qntk").read_bytes(), tmp_path / "damaged"
    expected, refusals = observed(pq.load(VERSION_1 / "frozen.qntk")), 0
    for place in range(0, len(whole), 17):
        path.write_bytes(whole[:place])
        with refused("damaged", errors=ValueError):
            pq.load(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x14]) + whole[place + 1 :])
        try:
            loaded = pq.load(path)
        except ValueError as error:
            refusals += "damaged" in str(error)
        else:  # a zip has bytes that nothing reads
            assert_same(observed(loaded), expected, 0)
    assert refusals > len(whole) / 17 / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3.*Upgrade"),
        ({"version": "1"}, "damaged"),
        ({"format": "other"}, "not written by pq.save"),
        ({"kind": "Oracle"}, "Oracle.*Upgrade"),
        ({"content": {"dict": []}}, "damaged"),
        ({"content": {"array": 99}}, "damaged"),
    ],
)
def test_other_files_are_named_for_what_they_are(changes, message, tmp_path):
    with refused(message):
        pq.load(rewritten(tmp_path / "file", **changes))


def test_foreign_files_and_pickles_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", W)
    with refused("not written by pq.save"):
        pq.load(tmp_path / "arrays.npz")
    path = rewritten(tmp_path / "file", content={"array": 99})
    with zipfile.ZipFile(path, "a") as file, file.open("99.npy", "w") as member:
        np.save(member, np.array([None]))
    with refused("damaged", "allow_pickle"):
        pq.load(path)
    with pytest.raises(FileNotFoundError):
        pq.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, result = tmp_path / "result", pq.load(VERSION_1 / "history.qntk")
    path.write_text("old")

    def fail(*args, **kwargs):
        raise OSError("The disk is full")

    monkeypatch.setattr(np, "save", fail)
    with pytest.raises(OSError, match="full"):
        pq.save(result, path)
    with refused("History, Forecast or Report"):
        pq.save(path, result)
    assert (os.listdir(tmp_path), path.read_text()) == (["result"], "old")


def test_a_loss_of_the_users_must_be_given_again():
    with refused("Pass that loss again"):
        pq.load(VERSION_1 / "own_loss.qntk")
    with refused("started at"):
        pq.load(VERSION_1 / "own_loss.qntk", loss=lambda z, y: ((z - y) ** 2).mean())
    with refused("not what"):
        pq.load(VERSION_1 / "frozen.qntk", loss=quartic)
