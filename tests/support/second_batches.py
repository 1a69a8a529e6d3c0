"""Every way to pass a second batch, as a function of (circuit, first batch, second batch, weights)."""

import numpy as np

import pennylane_qntk as pq


def _targets(data):
    return np.linspace(-0.5, 0.5, len(data))


def _forecast(theory):
    def test_outputs(circuit, first, second, w):
        forecast = pq.forecast(circuit, learning_rate=0.05, theory=theory)
        return forecast(first, w, y=_targets(first), x_test=second).test(3)

    return test_outputs


def _train(circuit, first, second, w):
    train = pq.train(circuit, learning_rate=0.05, steps=2)
    return train(first, w, y=_targets(first), x_test=second).test_outputs


def _ensemble(circuit, first, second, w):
    drawn = pq.ensemble(circuit, draws=3, seed=0)(first, w)
    return drawn.forecast(y=_targets(first), learning_rate=0.005, x_test=second).test(3).mean.value


WITH_A_SECOND_BATCH = {
    "qntk": lambda circuit, first, second, w: pq.qntk(circuit)(first, w, x2=second),
    "qntk_on_device": lambda circuit, first, second, w: pq.qntk(circuit, engine="device")(
        first, w, x2=second
    ),
    "dqntk": lambda circuit, first, second, w: pq.dqntk(circuit)(first, w, x_test=second),
    "operator": lambda circuit, first, second, w: (
        pq.kernel_operator(circuit)(first, w, x2=second) @ np.eye(len(second))
    ),
    "linearize": lambda circuit, first, second, w: pq.linearize(circuit, order=2)(
        first, w, x_test=second
    ).test(w + 0.1),
    "TangentKernel": lambda circuit, first, second, w: pq.TangentKernel(circuit, w)(first, second),
    "frozen": _forecast("frozen"),
    "corrected": _forecast("dqntk"),
    "hessian": _forecast("hessian"),
    "train": _train,
    "ensemble": _ensemble,
}
