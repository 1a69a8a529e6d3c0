"""Layers, estimators, kernels and results that the released code saved load, and give its numbers."""

import json
import pickle
import re
from pathlib import Path

import pytest
import torch

import pennylane_qntk as pq
from tests.support import released
from tests.support.oracle import assert_close

FOLDER = Path(__file__).parent / "fixtures" / "released"
NUMBERS = json.loads((FOLDER / "numbers.json").read_text())


def assert_gives_the_numbers_of(name, example):
    numbers = released.numbers(example)
    assert numbers.keys() == NUMBERS[name].keys()
    # TorchLayer holds its weights in single precision, and so their gradient too.
    for key, expected in NUMBERS[name].items():
        assert_close(numbers[key], expected, 1e-6 if key == "gradient" and "layer" in name else 1e-10)


# scikit-learn warns about an estimator from any other version of itself.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", released.EXAMPLES)
def test_a_released_pickle_loads_and_can_be_pickled_again(name):
    example = pickle.loads((FOLDER / f"{name}.pkl").read_bytes())
    assert_gives_the_numbers_of(name, example)
    assert_gives_the_numbers_of(name, pickle.loads(pickle.dumps(example)))


@pytest.mark.parametrize("name", released.RESULTS)
def test_a_released_result_with_rates_by_group_loads(name):
    assert_gives_the_numbers_of(name, pq.load(FOLDER / f"{name}.qntk"))


@pytest.mark.parametrize("name", NUMBERS)
def test_the_same_code_still_gives_the_released_numbers(name):
    assert_gives_the_numbers_of(name, (released.EXAMPLES | released.RESULTS)[name]())


def test_a_released_state_dict_loads():
    network = released.network(seed=1)
    network.load_state_dict(torch.load(FOLDER / "network_state.pt"))
    assert_gives_the_numbers_of("network", network)


def test_the_files_hold_no_bytecode_which_would_tie_them_to_one_python_and_one_machine():
    assert {path.stem for path in FOLDER.glob("*.pkl")} == set(released.EXAMPLES)
    for path in FOLDER.iterdir():
        assert not re.search(rb"_make_function|CodeType|\w/\w+\.py", path.read_bytes()), path.name
