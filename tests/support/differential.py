"""Compares the package with PennyLane's own forward runs on seeded random circuits.

    python -m tests.support.differential --count 10000 --start 0

Each circuit is expanded for a batch. One sample's output, and its derivatives along a random direction, must
match difference quotients of the QNode. Every other verdict is printed with its seed.
"""

import argparse
import collections
import contextlib
import functools
import warnings
from functools import partial

import numpy as np
import pennylane as qp
import torch

import pennylane_qntk as pq
from tests.support.oracle import leaves, plain
from tests.support.random_circuits import GATES, bits, pauli_word, pick, unitary

N_FEATURES, N_WEIGHTS = 3, 4
LABELS = [*range(11), -4, "a", "q0", "aux"]
WIDTHS = [*[1, 2, 2, 3, 3, 4] * 4, 5, 5, *range(6, 12)]
# For outputs, first and second derivatives. The last two are those of the difference quotients.
TOLERANCES = (1e-10, 2e-8, 2e-5)

# Of an array library `m`, two features, two weights and a constant. Kinks avoid the special weights.
SIMPLE_ANGLES = [
    lambda m, x, y, w, v, c: w,
    lambda m, x, y, w, v, c: w,
    lambda m, x, y, w, v, c: -w,
    lambda m, x, y, w, v, c: x,
    lambda m, x, y, w, v, c: c,
    lambda m, x, y, w, v, c: c * w + 0.3,
    lambda m, x, y, w, v, c: w * x + v,
    lambda m, x, y, w, v, c: w - v,
    lambda m, x, y, w, v, c: w * v - x,
]
HARD_ANGLES = [
    lambda m, x, y, w, v, c: w**2 / 4 + v**3 / 30,
    lambda m, x, y, w, v, c: m.sin(w + x) * c,
    lambda m, x, y, w, v, c: m.tanh(w * y) + m.arctan(v),
    lambda m, x, y, w, v, c: m.exp(-w * w) / (2 + m.cos(v)),
    lambda m, x, y, w, v, c: m.sqrt(1 + w * w) * m.arccos(x),
    lambda m, x, y, w, v, c: m.log(2 + x + m.sin(w)) + m.arcsin(y) * v,
    lambda m, x, y, w, v, c: (1.5 + x) ** (w / 4) + 2 ** (v / 4),
    lambda m, x, y, w, v, c: m.arctan2(w, 2 + x),
    lambda m, x, y, w, v, c: w * m.sqrt(m.abs(x)),
    lambda m, x, y, w, v, c: abs(w - 0.37) * y,
    lambda m, x, y, w, v, c: m.maximum(x, y) * w + m.minimum(v + 0.123, x),
    lambda m, x, y, w, v, c: m.sign(x) * w,
    lambda m, x, y, w, v, c: m.floor(3 * x) * w / 2 + (y % 0.3),
    lambda m, x, y, w, v, c: (w + 0.1) % (2 * np.pi),
    lambda m, x, y, w, v, c: m.clip(w + x, -0.77, 0.61),
    lambda m, x, y, w, v, c: m.where(x >= y, w, v * c),
    lambda m, x, y, w, v, c: w * (x > 0) + v * (y <= 0),
    lambda m, x, y, w, v, c: w if x > 0 else v * y,
    lambda m, x, y, w, v, c: w * c if v > 0.21 else m.cos(w),
    lambda m, x, y, w, v, c: v + max(x, y) * w,
    lambda m, x, y, w, v, c: w if x == 0 else w * y,
    lambda m, x, y, w, v, c: [w, v, c][int(abs(x) * 2)],
    lambda m, x, y, w, v, c: m.stack([w, v]) @ m.stack([x, y]),
    lambda m, x, y, w, v, c: m.mean(m.stack([w, v, x]) ** 2) / 3,
    lambda m, x, y, w, v, c: m.linalg.norm(m.stack([w, v, 2 + x])),
    lambda m, x, y, w, v, c: m.real(m.exp(1j * w) * (x + 1j * v)),
]


def shaped(values, *shape):
    return qp.math.reshape(values, shape)


def noncommuting(wires):
    return qp.dot([0.7, -0.4], [qp.X(wires[0]) @ qp.Y(wires[1]), qp.Z(wires[0])])


# name: (wires, angles, a function of the stacked angles and the wires)
TEMPLATES = {
    "AngleEmbedding": (2, 2, lambda a, q: qp.AngleEmbedding(a, q, rotation="Y")),
    "IQPEmbedding": (3, 3, qp.IQPEmbedding),
    "QAOAEmbedding": (2, 5, lambda a, q: qp.QAOAEmbedding(a[:2], shaped(a[2:], 1, 3), q)),
    "BasicEntanglerLayers": (3, 3, lambda a, q: qp.BasicEntanglerLayers(shaped(a, 1, 3), q)),
    "StronglyEntanglingLayers": (2, 6, lambda a, q: qp.StronglyEntanglingLayers(shaped(a, 1, 2, 3), q)),
    "SimplifiedTwoDesign": (2, 4, lambda a, q: qp.SimplifiedTwoDesign(a[:2], shaped(a[2:], 1, 1, 2), q)),
    "RandomLayers": (2, 3, lambda a, q: qp.RandomLayers(shaped(a, 1, 3), q, seed=3)),
    "ArbitraryUnitary": (1, 3, qp.ArbitraryUnitary),
    "ArbitraryStatePreparation": (1, 2, qp.ArbitraryStatePreparation),
    "SpecialUnitary": (1, 3, qp.SpecialUnitary),
    "QubitUnitary": (1, 1, lambda a, q: qp.QubitUnitary(qp.RY.compute_matrix(a[0]), q)),
    "DiagonalQubitUnitary": (1, 2, lambda a, q: qp.DiagonalQubitUnitary(qp.math.exp(1j * a), q)),
    "SelectPauliRot": (2, 2, lambda a, q: qp.SelectPauliRot(a, q[:1], q[1], "Y")),
    "Select": (2, 2, lambda a, q: qp.Select([qp.RX(a[0], q[0]), qp.RY(a[1], q[0])], q[1:])),
    "ControlledSequence": (3, 1, lambda a, q: qp.ControlledSequence(qp.RX(a[0], q[0]), q[1:])),
    "FermionicSingleExcitation": (3, 1, lambda a, q: qp.FermionicSingleExcitation(a[0], q)),
    "ApproxTimeEvolution": (2, 1, lambda a, q: qp.ApproxTimeEvolution(noncommuting(q), a[0], 2)),
    "TrotterProduct": (2, 1, lambda a, q: qp.TrotterProduct(noncommuting(q), a[0], order=2)),
    "CommutingEvolution": (2, 1, lambda a, q: qp.CommutingEvolution(qp.X(q[0]) + 0.5 * qp.Y(q[1]), a[0])),
    "evolve": (2, 1, lambda a, q: qp.evolve(noncommuting(q), a[0])),
    "exp": (2, 1, lambda a, q: qp.exp(qp.Y(q[0]) @ qp.Z(q[1]), 1j * a[0])),
    "prod": (2, 2, lambda a, q: qp.prod(qp.RX(a[0], q[0]), qp.CRY(a[1], q))),
    "change_op_basis": (2, 2, lambda a, q: qp.change_op_basis(qp.RX(a[0], q[0]), qp.CRY(a[1], q))),
    "Reflection": (1, 2, lambda a, q: qp.Reflection(qp.RY(a[0], q[0]), a[1])),
    "QFT": (3, 0, lambda a, q: qp.QFT(q)),
    "GroverOperator": (3, 0, lambda a, q: qp.GroverOperator(q)),
    "Permute": (3, 0, lambda a, q: qp.Permute([q[1], q[2], q[0]], q)),
}

# Each takes a strength and a wire. Those before AmplitudeDamping may be trained.
CHANNELS = [
    qp.BitFlip,
    qp.PhaseFlip,
    qp.DepolarizingChannel,
    partial(qp.PauliError, "Y"),
    qp.AmplitudeDamping,
    qp.PhaseDamping,
    lambda p, wires: qp.GeneralizedAmplitudeDamping(p, 0.3, wires),
    lambda p, wires: qp.ResetError(p, 0.1, wires),
    lambda p, wires: qp.ThermalRelaxationError(p, 1.2, 1.5, 0.3, wires),
]
TRANSFORMS = [
    qp.transforms.cancel_inverses,
    qp.transforms.merge_rotations,
    qp.transforms.commute_controlled,
    qp.transforms.split_non_commuting,
    qp.compile,
]


class Recipe:
    """One seed's circuit. Its steps are functions of ``(m, x, w)``, so any array library can run them."""

    def __init__(self, seed):
        rng = self.rng = np.random.default_rng([seed, 1])
        self.names = []
        self.engine = "device" if self.chance(0.2) else "auto"
        self.jit = self.chance(0.25)
        self.library = pick(rng, [np, np, qp.numpy, torch])
        self.kind = pick(rng, ["pure"] * 6 + ["state", "noisy", "measured"])
        width = min(pick(rng, WIDTHS), 4 if self.kind == "noisy" or self.engine == "device" else 11)
        # Second derivatives take many shifts on a device, and a sweep for each amplitude of a state.
        widest = 2 if self.engine == "device" else 4 if self.kind == "state" else 11
        self.order = 1 + (self.chance(0.25) and width <= widest)
        self.labels = pick(rng, LABELS, width) if self.chance(0.4) else list(range(width))
        self.hard_share = pick(rng, [0, 0.2, 0.5])

        middle = [self.gate() for _ in range(rng.integers(1, 4) + width // 3)]
        for _ in range(rng.integers(1, 3) * (self.kind in ("noisy", "measured"))):
            step = self.channel() if self.kind == "noisy" else self.mid_circuit_measurement()
            middle.insert(rng.integers(len(middle) + 1), step)
        self.steps = [self.preparation(), self.layer(), *middle, self.layer()]
        self.measurements = [self.measurement() for _ in range(pick(rng, [1, 1, 2, 3]))]
        if self.kind == "state":
            self.measurements[0] = lambda m, x, w: qp.state()

        # Deferring a measurement takes wires of its own.
        named = self.kind != "measured" and self.chance(0.5)
        self.device = qp.device(
            "default.mixed" if self.kind == "noisy" else "default.qubit",
            wires=pick(rng, self.labels, width) if named else None,
        )
        self.transform = pick(rng, TRANSFORMS) if self.kind == "pure" and self.chance(0.06) else None
        costly = (
            self.engine == "device" or self.kind == "noisy" or self.transform or self.order == 2 or width > 8
        )
        self.data = rng.uniform(
            -0.95, 0.95, (pick(rng, [1, 2, 3] if costly else [1, 1, 2, 3, 9]), N_FEATURES)
        )
        if self.chance(0.25):
            self.data = np.round(self.data * 1.3) / 2
        self.weights = pick(rng, [self.generic_weights] * 3 + [self.special_weights] * 2)()
        self.sample = rng.integers(len(self.data))
        self.direction = rng.uniform(0.3, 1, N_WEIGHTS) * rng.choice([-1, 1], N_WEIGHTS)

    def __str__(self):
        settings = [self.kind, self.library.__name__, self.engine, f"order {self.order}", f"jit {self.jit}"]
        transform = [self.transform.tape_transform.__name__] if self.transform else []
        return ", ".join([*settings, *transform, *self.names, f"weights {self.weights.round(2)}"])

    def qnode(self, m):
        def circuit(x, w):
            self.outcomes = []
            for step in self.steps:
                step(m, x, w)
            return [measure(m, x, w) for measure in self.measurements]

        return qp.QNode(circuit, self.device, diff_method=None)

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def wires(self, most):
        return pick(self.rng, self.labels, self.rng.integers(1, most + 1))

    def generic_weights(self):
        return self.rng.uniform(-4, 4, N_WEIGHTS)

    def special_weights(self):
        generic, turns = self.generic_weights(), self.rng.integers(-2, 3, N_WEIGHTS) * np.pi
        some = generic * bits(self.rng, N_WEIGHTS)
        return pick(self.rng, [0 * generic, np.full(N_WEIGHTS, generic[0]), turns, turns / 2, some])

    def angle(self):
        form = pick(self.rng, HARD_ANGLES if self.chance(self.hard_share) else SIMPLE_ANGLES)
        (i, j), (k, n) = self.rng.permutation(N_FEATURES)[:2], self.rng.integers(N_WEIGHTS, size=2)
        constant = self.rng.uniform(-2, 2)
        # Adding zero makes a constant a number of the library.
        return lambda m, x, w: form(m, x[i], x[j], w[k], w[n], constant) + m.zeros((), dtype=m.float64)

    def angles(self, count):
        angles = [self.angle() for _ in range(count)]
        return lambda m, x, w: m.stack([angle(m, x, w) for angle in angles]) if count else ()

    def layer(self):
        """Generic rotations let a gate's effect reach the outputs. Bare wires test the light cones."""
        wires = [wire for wire in self.labels if self.chance(0.7)]
        constants, entangles = self.rng.uniform(-3, 3, (len(wires), 3)), self.chance(0.4)

        def apply(m, x, w):
            for wire, three in zip(wires, constants, strict=True):
                qp.Rot(*three, wire)
            for pair in zip(wires[::2], wires[1::2], strict=False) if entangles else ():
                qp.CNOT(pair)

        return apply

    def preparation(self):
        wires = self.wires(2)
        size = 2 ** len(wires)
        state, pattern = unitary(self.rng, len(wires))[0], bits(self.rng, len(wires))
        angles, lift = self.angles(size), np.eye(size)[0] * 0.9871

        def vector(m, x, w):
            return angles(m, x, w) + qp.math.convert_like(lift, w)

        options = {
            "BasisState": lambda m, x, w: qp.BasisState(np.array(pattern), wires),
            "BasisEmbedding": lambda m, x, w: qp.BasisEmbedding([int(a > 0) for a in x[: len(wires)]], wires),
            "StatePrep": lambda m, x, w: qp.StatePrep(state, wires),
            "Mottonen": lambda m, x, w: qp.MottonenStatePreparation(state, wires),
            "padded": lambda m, x, w: qp.AmplitudeEmbedding(x[: size - 1], wires, pad_with=0.375),
            "AmplitudeEmbedding": lambda m, x, w: qp.AmplitudeEmbedding(
                vector(m, x, w), wires, normalize=True
            ),
        }
        if self.chance(0.7):
            return lambda m, x, w: None
        self.names.append(pick(self.rng, list(options)))
        return options[self.names[-1]]

    def gate(self):
        rng, is_template = self.rng, self.chance(0.15) and (self.engine, self.order) != ("device", 2)
        table = TEMPLATES if is_template else GATES
        fitting = [name for name, (size, count, _) in table.items() if size <= len(self.labels)]
        with_angles = [name for name in fitting if table[name][1]]
        name = pick(rng, with_angles if self.chance(0.5) else fitting)
        size, count, maker = table[name]
        shuffled = pick(rng, self.labels, len(self.labels))
        wires, spare, angles = shuffled[:size], shuffled[size:], self.angles(count)
        if not is_template:
            gate = maker(rng)
            maker = lambda a, q: gate(*a, wires=q)  # noqa: E731
        # A fractional power of a rotation depends on the choice of branch.
        power = pick(rng, [2, 3, -1, *([0.5] if name in ("X", "Z", "S", "T", "SWAP", "CNOT") else [])])
        control = spare[: rng.integers(1, 3)]
        options = {
            f"pow {power}": partial(qp.pow, z=power),
            "adjoint": qp.adjoint,
            "ctrl": partial(qp.ctrl, control=control, control_values=bits(rng, len(control))),
        }
        chosen = [
            key for key in pick(rng, list(options), 3) if self.chance(0.17) and (control or key != "ctrl")
        ]
        self.names.append(" of ".join([*chosen[::-1], name]))

        def apply(m, x, w):
            functools.reduce(lambda op, key: options[key](op), chosen, maker(angles(m, x, w), wires))

        if not self.chance(0.06):
            return apply
        return lambda m, x, w: [apply(m, x, w) for _ in range(1 + int(x[0] > 0) + int(x[1] > 0.2))]

    def channel(self):
        index, wire = self.rng.integers(len(CHANNELS)), pick(self.rng, self.labels)
        angle, fixed = self.angle(), pick(self.rng, [0.0, 0.1, 0.35])
        strength = pick(
            self.rng,
            [
                lambda m, x, w: fixed,
                lambda m, x, w: fixed,
                lambda m, x, w: x[0] ** 2 / 2,
                lambda m, x, w: 0.3 + 0.2 * m.sin(angle(m, x, w)) if index < 4 else 0.2,
            ],
        )
        self.names.append(f"channel {index}")
        return lambda m, x, w: CHANNELS[index](strength(m, x, w), wires=wire)

    def mid_circuit_measurement(self):
        wire, target = pick(self.rng, self.labels), pick(self.rng, self.labels)
        reset, angle, other = self.chance(0.4), self.angle(), pick(self.rng, [None, qp.RX, qp.PhaseShift])
        condition = pick(
            self.rng, [lambda a, b: b, lambda a, b: b == 0, lambda a, b: a & b, lambda a, b: a + b == 1]
        )

        def apply(m, x, w):
            self.outcomes.append(qp.measure(wire, reset=reset))
            qp.cond(condition(self.outcomes[0], self.outcomes[-1]), qp.RY, other)(angle(m, x, w), target)

        return apply

    def observable(self):
        rng = self.rng

        def word():
            wires = self.wires(3)
            return qp.pauli.PauliWord(dict(zip(wires, pauli_word(rng, len(wires)), strict=True))).operation()

        wires, words, angles = self.wires(2), [word() for _ in range(3)], self.angles(2)
        matrix, pattern, weights = unitary(rng, len(wires)), bits(rng, len(wires)), rng.normal(size=11)
        hermitian = matrix + matrix.conj().T
        options = {
            "word": lambda m, x, w: words[0],
            "Z": lambda m, x, w: qp.Z(wires[0]),
            "Hadamard": lambda m, x, w: qp.Hadamard(wires[0]),
            "sum": lambda m, x, w: qp.dot(weights[:4], [*words, qp.Identity(wires[0])]),
            "local sum": lambda m, x, w: qp.dot(weights[: len(self.labels)], [qp.Y(q) for q in self.labels]),
            "trained sum": lambda m, x, w: qp.Hamiltonian(angles(m, x, w), words[:2]),
            "Hermitian": lambda m, x, w: qp.Hermitian(hermitian, wires),
            "mixed sum": lambda m, x, w: 0.5 * qp.Hermitian(hermitian, wires) + words[0],
            "Projector": lambda m, x, w: qp.Projector(pattern, wires),
            "state Projector": lambda m, x, w: qp.Projector(matrix[0], wires),
        }
        self.names.append(pick(rng, list(options)))
        return options[self.names[-1]]

    def measurement(self):
        observable, wires = self.observable(), self.wires(2)
        options = {
            "expval": lambda m, x, w: qp.expval(observable(m, x, w)),
            "var": lambda m, x, w: qp.var(observable(m, x, w)),
            "probs": lambda m, x, w: qp.probs(wires),
            "probs in a basis": lambda m, x, w: qp.probs(op=qp.prod(*map(qp.Y, wires))),
            "purity": lambda m, x, w: qp.purity(wires),
            "density_matrix": lambda m, x, w: qp.density_matrix(wires[:1]),
            "all probs": lambda m, x, w: qp.probs(),
            "outcome probs": lambda m, x, w: qp.probs(op=self.outcomes),
            "outcome var": lambda m, x, w: qp.var(self.outcomes[0] - 2 * self.outcomes[-1]),
        }
        names = list(options)
        special = names[7:] * 2 if self.kind == "measured" else names[6:7] * (len(self.labels) < 7)
        self.names.append(pick(self.rng, ["expval"] * 6 + ["var", "probs", *names[1:6], *special]))
        return options[self.names[-1]]


def flat(result):
    return np.concatenate([plain(leaf).ravel() for leaf in leaves(result)])


def our_terms(recipe):
    """Return the engine, and one sample's output and derivatives along the direction."""
    qnode = recipe.qnode(recipe.library)
    qnode = recipe.transform(qnode) if recipe.transform else qnode
    hold = {np: np.array, qp.numpy: partial(qp.numpy.array, requires_grad=False), torch: torch.tensor}
    data, weights = (hold[recipe.library](array) for array in (recipe.data, recipe.weights))
    if recipe.library is qp.numpy:
        weights.requires_grad = True
    expand = pq.linearize(qnode, order=recipe.order, engine=recipe.engine, jit=recipe.jit, progress=False)
    if recipe.jit:  # leaves traces of other branches behind
        expand(-data[:1], 0.4 - weights)
    with qp.Tracker(recipe.device) if recipe.engine == "auto" else contextlib.nullcontext() as tracker:
        expansion = expand(data, weights)
    before, centre, after = (
        plain(expansion(hold[recipe.library](recipe.weights + step * recipe.direction)))[
            recipe.sample
        ].ravel()
        for step in (-1, 0, 1)
    )
    terms = [centre, (after - before) / 2, after + before - 2 * centre]
    return "device" if tracker is None or tracker.totals else "compiled", terms[: recipe.order + 1]


def matches(found, expected):
    return all(
        a.shape == b.shape and np.all(np.abs(a - b) <= tolerance * max(1, np.abs(b).max()))
        for a, b, tolerance in zip(found, expected, TOLERANCES, strict=False)
    )


def reference(recipe, qnode):
    """Return a function from a step size to the QNode's output and its two difference quotients."""

    @functools.cache
    def at(step):
        return flat(qnode(recipe.data[recipe.sample], recipe.weights + step * recipe.direction))

    def quotients(step):
        low, middle, high = at(-step), at(0), at(step)
        return np.array([middle, (high - low) / (2 * step), (high + low - 2 * middle) / step**2])

    return quotients


def judge(seed):
    """Return the verdict, the engine that ran, and details."""
    recipe = Recipe(seed)
    qnode = recipe.qnode(np)
    quotients = reference(recipe, recipe.transform(qnode) if recipe.transform else qnode)
    try:
        rough = quotients(2e-5)
    except Exception as error:
        return "invalid", recipe.engine, f"{recipe}: PennyLane raises {error!r:.200}"
    try:
        engine, found = our_terms(recipe)
    except Exception as error:
        return "raises", recipe.engine, f"{recipe}: {error!r:.300}"
    if matches(found, rough):
        return "agrees", engine, ""
    for step in (1e-3, 1e-2, 1e-4):  # extrapolation removes the quotients' own error
        fine = (4 * quotients(step) - quotients(2 * step)) / 3
        if matches(found, fine):
            return "agrees", engine, ""
    gaps = [np.abs(a - b).max() if a.shape == b.shape else np.inf for a, b in zip(found, fine, strict=False)]
    return "differs", engine, f"{recipe}: by {', '.join(f'{gap:.1e}' for gap in gaps)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--start", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = collections.Counter()
    for seed in range(arguments.start, arguments.start + arguments.count):
        verdict, engine, details = judge(seed)
        counts[verdict, engine] += 1
        if details:
            print(seed, verdict, details, flush=True)
    for (verdict, engine), count in sorted(counts.items()):
        print(f"{count:6} {verdict} ({engine})")
    return any(verdict == "differs" for verdict, _ in counts)


if __name__ == "__main__":
    raise SystemExit(main())
