"""Draws random pre-processing programs from the vocabulary. A seed fixes the program and its arguments."""

import itertools
import re

import numpy as np

from tests.habits import vocabulary
from tests.habits.reference import NoReference
from tests.habits.scripts import DATA_DTYPES, Script, draw_arguments, pick

DIALECTS = {"numpy": 0.3, "qp.numpy": 0.14, "qp.math": 0.18, "torch": 0.3, "jax": 0.08}

# The libraries of the data and of the weights.
_LIBRARIES = {
    "numpy": {("numpy", "numpy"): 1},
    "qp.numpy": {("autograd", "autograd"): 0.6, ("numpy", "autograd"): 0.4},
    "qp.math": {
        ("numpy", "numpy"): 0.3,
        ("autograd", "autograd"): 0.15,
        ("numpy", "autograd"): 0.1,
        ("torch", "torch"): 0.3,
        ("numpy", "torch"): 0.05,
        ("jax", "jax"): 0.07,
        ("numpy", "jax"): 0.03,
    },
    "torch": {("torch", "torch"): 0.85, ("numpy", "torch"): 0.15},
    "jax": {("jax", "jax"): 0.7, ("numpy", "jax"): 0.3},
}
_VOCABULARIES = {
    "numpy": vocabulary.NUMPY,
    "qp.numpy": vocabulary.QP_NUMPY,
    "qp.math": vocabulary.QP_MATH,
    "torch": vocabulary.TORCH,
    "jax": vocabulary.JAX,
}
_PLACEHOLDER = re.compile(r"(?<![\w.])(lib|[ABCIJLSUV])\b")


def dialect_of(seed):
    return pick(np.random.default_rng(seed), DIALECTS)


def first_with_a_reference(seed, use):
    """Return a seed's script and ``use(script)``, redrawing for as long as that raises `NoReference`."""
    rng = np.random.default_rng(seed)
    dialect = pick(rng, DIALECTS)
    libraries = pick(rng, _LIBRARIES[dialect])
    for attempt in itertools.count():
        if attempt % 10 == 0:  # the dtypes outlast a few redraws, or the awkward ones would become rare
            data_dtype = pick(rng, DATA_DTYPES)
            weight_dtype = pick(rng, {"float64": 0.7, "float32": 0.3})
            if libraries[0] in ("torch", "jax") and data_dtype.startswith("float") and rng.random() < 0.7:
                weight_dtype = data_dtype
        data_kind = pick(rng, ["generic", "mixed", "tenths", "quarters"])
        arguments = draw_arguments(rng, data_dtype, data_kind, weight_dtype, rng.random() < 0.1)
        x64 = not (libraries[1] == "jax" and weight_dtype == "float32" and "64" not in data_dtype)
        script = Script(f"seed {seed}", _draw_body(rng, dialect, *libraries), *libraries, *arguments, x64)
        try:
            return script, use(script)
        except NoReference:
            if attempt == 200:
                raise


class _Writer:
    """Fills in templates one after another, giving each result a new name."""

    def __init__(self, rng):
        self.rng, self.lines, self.names = rng, [], iter("abcdefgh")

    def write(self, template, words, latest, earlier):
        rng, name = self.rng, next(self.names)
        first, second = rng.permutation(4)[:2]
        values = {
            "lib": words.module,
            "A": latest,
            "B": earlier,
            "C": pick(rng, ["0.5", "2", "-1.5", "0.3", "np.pi"]),
            "I": str(first),
            "J": str(second),
            "L": pick(rng, ["0", "0.1", "0.25", "0.3", "0.5", "0.7", "1"]),
            "U": f"{name}2",
            "V": name,
        }

        def fill(text):
            return _PLACEHOLDER.sub(lambda match: values[match[0]], text)

        if re.search(r"\bS\b", template):
            values["S"] = f"{name}1"
            self.lines.append(f"{name}1 = {fill(pick(rng, words.numbers))}")
        self.lines.append(fill(template if re.search(r"\bV\b", template) else f"V = {template}"))
        return name

    def extend(self, vectors, words, special, chance):
        """Add a vector computed from `vectors`, by one of the `special` templates with that `chance`."""
        roll = self.rng.random()
        if special and roll < chance:
            templates = special
        elif roll > 0.8:
            templates = [step for step in words.steps if re.search(r"\bS\b", step)]
        else:
            templates = words.steps
        vectors.append(self.write(pick(self.rng, templates), words, vectors[-1], pick(self.rng, vectors)))


def _draw_body(rng, dialect, data_library, weight_library):
    words, writer = _VOCABULARIES[dialect], _Writer(rng)
    is_foreign = data_library == "numpy" and weight_library in ("torch", "jax")
    data_words = vocabulary.NUMPY if is_foreign and dialect != "qp.math" else words
    stops = [] if weight_library == "numpy" else words.stops  # NumPy has no derivative to stop

    data, weights = ["x"], ["w"]
    for _ in range(pick(rng, {0: 0.1, 1: 0.55, 2: 0.35})):
        writer.extend(data, data_words, data_words.data_steps, 0.15)
    if rng.random() < 0.25:
        writer.extend(weights, words, stops, 0.06)
    mixture = pick(rng, vocabulary.FOREIGN_MIXTURES if is_foreign else vocabulary.MIXTURES)
    mixed = ["w", writer.write(mixture, words, data[-1], weights[-1])]
    for _ in range(pick(rng, {0: 0.35, 1: 0.5, 2: 0.15})):
        writer.extend(mixed, words, stops, 0.06)

    last = mixed[-1]
    gates = [
        f"qp.RX({last}[0], 0)\nqp.RY({last}[1], 0)\nqp.RZ({last}[2], 0)\nqp.RX({last}[3], 0)",
        f"for k in range(2):\n    qp.RX({last}[k], 0)\n    qp.RY({last}[k + 2], 0)",
        f"qp.RX({last}[0] + 0.5 * {last}[1], 0)\nqp.RY({last}[2] * w[0] + {last}[3], 0)",
        f"qp.RX({data[-1]}[1], 0)\nqp.RY({last}[0] + 0.3 * {last}[2], 0)\nqp.RX({last}[-1], 0)",
    ]
    return "\n".join([*writer.lines, pick(rng, gates)])
