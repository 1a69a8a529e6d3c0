"""Sets of distinct Pauli words, whose size is a hybrid layer's width."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pennylane as qp

from pennylane_qntk.support.checks import one_of, whole_number

_LETTERS = "ZXY"

Word = tuple[tuple[int, str], ...]


def fewest_qubits(width: int) -> int:
    """Return the smallest ``n`` with ``4**n - 1 >= width``."""
    return (width.bit_length() + 1) // 2


def pauli_observables(width: int, n_qubits: int, *, order: str = "local", seed: Any = None) -> list[Any]:
    """Return `width` distinct Pauli words on wires ``0 .. n_qubits - 1``, none of them the identity.

    The cost follows `width`, not ``4**n_qubits``. A smaller set is the start of a larger one.

    Args:
        width: How many, at most ``4**n_qubits - 1``.
        n_qubits: The number of wires.
        order: ``"local"`` takes the words on one wire first, starting with every ``Z``, then those on two,
            and so on. ``"random"`` draws uniformly from all words.
        seed: A seed or a NumPy generator for the random order.

    >>> pq.nn.pauli_observables(7, 2)
    [Z(0), Z(1), X(0), X(1), Y(0), Y(1), Z(0) @ Z(1)]
    """
    width, n_qubits = whole_number(width, "width"), whole_number(n_qubits, "n_qubits")
    one_of(order, "order", ("local", "random"))
    if n_qubits < fewest_qubits(width):
        raise ValueError(
            f"width={width} exceeds the {4**n_qubits - 1} Pauli words on n_qubits={n_qubits}. "
            f"Use at least {fewest_qubits(width)} qubits."
        )
    words = _local_words(n_qubits) if order == "local" else _random_words(n_qubits, seed)
    with qp.QueuingManager.stop_recording():
        return [qp.pauli.PauliWord(dict(word)).operation() for word in itertools.islice(words, width)]


def _local_words(n_qubits: int) -> Iterator[Word]:
    for weight in range(1, n_qubits + 1):
        for letters in itertools.product(_LETTERS, repeat=weight):
            for wires in itertools.combinations(range(n_qubits), weight):
                yield tuple(zip(wires, letters, strict=True))


def _random_words(n_qubits: int, seed: Any) -> Iterator[Word]:
    generator = np.random.default_rng(seed)
    seen: set[Word] = {()}
    while True:
        for digits in generator.integers(4, size=(256, n_qubits)).tolist():
            word = tuple((wire, _LETTERS[digit - 1]) for wire, digit in enumerate(digits) if digit)
            if word not in seen:
                seen.add(word)
                yield word
