"""Calls that come naturally to someone who knows PennyLane's own optimisers and workflows."""

import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq

X, Y = np.array([0.1, 0.7, 1.9]), np.array([1.0, -1.0, 0.5])
W = np.array([0.3, -0.8])


@qp.qnode(qp.device("default.qubit"))
def classifier(weights, x):
    qp.RY(weights[0] * x, 0)
    qp.RX(weights[1], 0)
    return qp.expval(qp.Z(0))


@qp.qnode(qp.device("default.qubit"))
def energy(weights):
    qp.RY(weights[0], 0)
    qp.CRY(weights[1], [0, 1])
    return qp.expval(qp.Z(0) @ qp.Z(1) + 0.5 * qp.X(0))


def descend(optimiser, cost, steps):
    weights = qp.numpy.array(W)
    for _ in range(steps):
        weights = optimiser.step(cost, weights)
    return weights


@pytest.mark.parametrize("build", [qp.GradientDescentOptimizer, lambda rate: qp.MomentumOptimizer(rate, 0.6)])
def test_pennylane_s_optimisers_are_followed_step_for_step(build):
    history = pq.train(classifier, learning_rate=build(0.2), steps=6, loss="mean")(W, X, y=Y)
    real = descend(build(0.2), lambda w: ((classifier(w, X) - Y) ** 2).mean(), 6)
    np.testing.assert_allclose(history.weights[-1], real, atol=1e-12)

    future = pq.forecast(classifier, learning_rate=build(0.2), loss="mean")(W, X, y=Y)
    start, slopes = classifier(W, X), qp.jacobian(lambda w: classifier(w, X))(qp.numpy.array(W))
    linear = descend(build(0.2), lambda w: ((start + qp.numpy.dot(slopes, w - W) - Y) ** 2).mean(), 6)
    np.testing.assert_allclose(future.weights(6), linear, atol=1e-12)


def test_the_stepsize_is_read_at_each_call():
    optimiser = qp.GradientDescentOptimizer(0.2)
    step = pq.train(classifier, learning_rate=optimiser, steps=1)
    long = step(W, X, y=Y).weights[-1] - W
    optimiser.stepsize = 0.1
    np.testing.assert_allclose(step(W, X, y=Y).weights[-1] - W, long / 2)


@pytest.mark.parametrize(
    "kind", [qp.AdamOptimizer, qp.NesterovMomentumOptimizer, qp.QNGOptimizer, qp.RotosolveOptimizer]
)
def test_other_optimisers_are_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}.*pq.linearize"):
        pq.forecast(classifier, learning_rate=kind())


def test_momentum_is_never_dropped_or_overridden():
    optimiser = qp.MomentumOptimizer(0.1, 0.5)
    for transform in pq.qntk, pq.diagnose:
        with pytest.raises(ValueError, match="not plain gradient descent"):
            transform(classifier, learning_rate=optimiser)
    with pytest.raises(ValueError, match="would be ignored"):
        pq.forecast(classifier, learning_rate=optimiser, momentum=0.1)
    descend(optimiser, energy, 1)
    with pytest.raises(ValueError, match="reset"):
        pq.forecast(classifier, learning_rate=optimiser)


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_an_energy_is_minimised_without_targets(convert, tmp_path):
    options = {"learning_rate": 0.3, "loss": lambda z, y: z.sum()}
    history = pq.train(energy, steps=5, **options)(convert(W))
    real = descend(qp.GradientDescentOptimizer(0.3), energy, 5)
    np.testing.assert_allclose(history.weights[-1], real, atol=1e-12)

    pq.save(pq.forecast(energy, **options)(convert(W)), tmp_path / "run")
    gradient = qp.grad(energy)(qp.numpy.array(W))
    loaded = pq.load(tmp_path / "run", loss=options["loss"])
    assert loaded.loss(2) == pytest.approx(energy(W) - 2 * 0.3 * gradient @ gradient)


def test_a_loss_that_uses_its_targets_asks_for_them():
    with pytest.raises(TypeError, match="Pass the targets as y="):
        pq.train(energy, learning_rate=0.1, steps=1, loss=lambda z, y: ((z - y) ** 2).sum())(W)


def test_circuits_without_data_are_compared_on_targets_alone():
    compared = pq.compare({"only": (energy, 2)}, draws=2, steps=10, seed=0)
    assert compared(y=-1.0)["only"].loss == compared(None, -1.0)["only"].loss
    with pytest.raises(TypeError, match="takes its data as x"):
        pq.compare({"only": (classifier, 2)})(y=Y)


@pytest.mark.parametrize("shapes", [2, {"weights": 2, "bais": ()}])
def test_compare_names_an_argument_without_weights(shapes):
    @qp.qnode(qp.device("default.qubit"))
    def biased(weights, bias, x):
        qp.RY(weights[0] * x + weights[1], 0)
        return qp.expval(qp.Z(0) + bias * qp.I(0))

    with pytest.raises(TypeError, match=r"bias gets no weights.*each of \['weights', 'bias'\]"):
        pq.compare({"only": (biased, shapes)})(X, y=Y)


SQUARED_ONLY = {
    "diagnose": lambda loss, rate: (
        pq.diagnose(classifier, loss=loss, learning_rate=rate)(W, X, y=Y).steps_to_target
    ),
    "ensemble": lambda loss, rate: (
        pq.ensemble(classifier, draws=4, seed=0)(W, X)
        .forecast(y=Y, loss=loss, learning_rate=rate)
        .loss(3)
        .value
    ),
    "compare": lambda loss, _: (
        pq.compare({"only": (classifier, 2)}, loss=loss, draws=2, steps=5, seed=0)(X, Y)["only"].loss.value
    ),
}


@pytest.mark.parametrize("name", SQUARED_ONLY)
def test_advice_takes_losses_and_rates_as_forecast_does(name):
    figure = SQUARED_ONLY[name]
    assert figure(torch.nn.MSELoss(), qp.GradientDescentOptimizer(0.05)) == figure("mean", 0.05)
    for loss in "cross_entropy", torch.nn.MSELoss(reduction="sum"):
        with pytest.raises(ValueError, match=r"squared losses only.*pq\.forecast"):
            figure(loss, 0.05)


def test_diagnose_refuses_a_rate_for_each_group():
    with pytest.raises(TypeError, match="one learning_rate for all weights, got a SGD"):
        pq.diagnose(classifier, learning_rate=torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1))


def test_a_forecast_loads_with_the_loss_that_made_it(tmp_path):
    future = pq.forecast(classifier, learning_rate=0.1, loss=torch.nn.MSELoss())(W, X, y=Y)
    pq.save(future, tmp_path / "run")
    assert pq.load(tmp_path / "run", loss=torch.nn.MSELoss()).loss(3) == future.loss(3)
    with pytest.raises(ValueError, match="is not what"):
        pq.load(tmp_path / "run", loss="sum")
