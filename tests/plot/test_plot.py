import subprocess
import sys

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pennylane as qp
import pytest
import torch

import pennylane_qntk as pq

X, Y, START = np.array([0.0, 0.5, 1.0, 2.0]), np.array([0.3, 0.5, 0.4, 0.9]), np.array([0.2, 0.1])
RATE, STEPS, STRIDE = 0.1, 25, 10
RECORDED = [0, 10, 20, 25]


@qp.qnode(qp.device("default.qubit"))
def sine(x, weights):
    qp.RY(weights[0] * x + weights[1], 0)
    return qp.expval(qp.X(0))


@qp.qnode(qp.device("default.qubit"))
def state(weights):
    qp.RY(weights[0], 0)
    qp.RZ(weights[1], 0)
    return qp.state()


def descend_by_hand():
    """The losses and kernels of `sine`, from its closed form."""
    features, weights, losses, kernels = np.stack([X, np.ones(4)], axis=1), START, [], []
    for _ in range(STEPS + 1):
        residuals, jacobian = np.sin(features @ weights) - Y, np.cos(features @ weights)[:, None] * features
        losses.append(residuals @ residuals / 2)
        kernels.append(jacobian @ jacobian.T)
        weights = weights - RATE * residuals @ jacobian
    return np.array(losses), np.array(kernels)[RECORDED]


LOSSES, KERNELS = descend_by_hand()


def train(weights=START, steps=STEPS):
    return pq.train(sine, learning_rate=RATE, steps=steps, stride=STRIDE)(X, weights, y=Y)


def forecast(weights=START, rate=RATE):
    return pq.forecast(sine, learning_rate=rate)(X, weights, y=Y)


def lines(ax, style):
    return [line for line in ax.lines if line.get_linestyle() == style]


def heights(ax, style):
    return np.array([line.get_ydata() for line in lines(ax, style)])


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


@pytest.fixture(autouse=True)
def _figures_render():
    matplotlib.use("Agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).draw_without_rendering()
    plt.close("all")


@pytest.fixture(params=["numpy", "torch", "jax"])
def weights(request):
    return {"numpy": np.array, "torch": torch.tensor, "jax": jax.numpy.array}[request.param](START)


def test_loss_shows_the_run_and_its_forecast(weights):
    ax = pq.plot.loss(train(weights), forecast(weights))
    np.testing.assert_allclose(heights(ax, "-"), [LOSSES], atol=1e-12)
    step = np.eye(4) - RATE * KERNELS[0]
    residuals = [np.linalg.matrix_power(step, t) @ (np.sin(0.2 * X + 0.1) - Y) for t in range(STEPS + 1)]
    np.testing.assert_allclose(heights(ax, "--"), [np.square(residuals).sum(axis=1) / 2], atol=1e-12)
    assert all(list(line.get_xdata()) == list(range(STEPS + 1)) for line in ax.lines)
    assert legend(ax) == ["gradient descent", "forecast"]
    assert ax.get_yscale() == "linear"


def test_forecasts_are_numbered_or_labelled():
    slow, fast = forecast(rate=0.01), forecast()
    assert legend(pq.plot.loss(forecasts=[slow, fast], steps=5)) == ["forecast 1", "forecast 2"]
    ax = pq.plot.loss(forecasts={0.01: slow, "fast": fast}, steps=[7, 0, 3])
    assert legend(ax) == ["0.01", "fast"]
    for line, future in zip(ax.lines, (slow, fast), strict=True):
        np.testing.assert_array_equal(line.get_xydata().T, [[0, 3, 7], future.loss([0, 3, 7])])


def test_a_forecast_alone_runs_until_it_settles():
    future = forecast()
    losses = pq.plot.loss(forecasts=future).lines[0].get_ydata() - future.loss_floor
    assert 0 < losses[-1] < 0.05**2 * losses[0]


def test_a_long_forecast_is_thinned_but_keeps_its_first_steps():
    times = pq.plot.loss(train(), forecast(), steps=10**9).lines[1].get_xdata()
    assert len(times) <= 2001
    assert [*times[:4], times[-1]] == [0, 1, 2, 3, 10**9]


def test_a_vanishing_loss_gets_a_log_scale_that_stops_at_rounding():
    future = pq.forecast(sine, learning_rate=0.3)(X[:1], START, y=[0.5])
    ax = pq.plot.loss(forecasts=future, steps=2000)
    assert ax.get_yscale() == "log"
    assert 1e-35 < ax.get_ylim()[0] < future.loss(0) < ax.get_ylim()[1]


def test_a_forecast_below_zero_keeps_the_linear_scale():
    future = pq.forecast(sine, learning_rate=RATE, theory="hessian")([0.0], [0.0, 1.5], y=[-1.0])
    ax = pq.plot.loss(forecasts=future)
    assert -100 < ax.get_ylim()[0] < ax.lines[0].get_ydata()[-1] < 0
    assert ax.get_yscale() == "linear"


def test_unknown_losses_are_skipped():
    history = train()
    history.loss = np.where(np.arange(STEPS + 1) % 10, np.nan, history.loss)
    np.testing.assert_allclose(pq.plot.loss(history).lines[0].get_xydata().T, [[0, 10, 20], LOSSES[::10]])
    history.loss[:] = np.nan
    assert legend(pq.plot.loss(history, forecast())) == ["forecast"]
    with pytest.raises(ValueError, match="no loss to draw"):
        pq.plot.loss(history)


def test_eigenvalues_are_solid_and_their_last_values_dashed(weights):
    ax = pq.plot.eigenvalues(train(weights))
    expected = np.linalg.eigvalsh(KERNELS)[:, [-1, -2]].T
    np.testing.assert_allclose(heights(ax, "-"), expected, atol=1e-12)
    np.testing.assert_allclose(heights(ax, "--"), expected[:, [-1, -1]], atol=1e-12)
    assert list(ax.lines[0].get_xdata()) == RECORDED
    assert [line.get_color().tolist() for line in lines(ax, "-")] == [
        line.get_color().tolist() for line in lines(ax, "--")
    ]


def test_zero_eigenvalues_are_left_out():
    duplicates = pq.train(sine, learning_rate=RATE, steps=3)([0.7, 0.7], START, y=[0.5, 0.5])
    assert len(lines(pq.plot.eigenvalues(duplicates), "-")) == 1
    flat = pq.train(sine, learning_rate=RATE, steps=3)([0.0], START, y=[0.5])
    flat.eigenvalues[:] = 0
    with pytest.raises(ValueError, match="zero at every step"):
        pq.plot.eigenvalues(flat)


@pytest.mark.parametrize(
    ("entries", "drawn"),
    [(None, [(0, 0), (1, 1), (3, 3), (0, 1), (0, 3), (1, 3)]), ([(2, 1), (2, 2)], [(2, 1), (2, 2)])],
)
def test_kernel_entries_are_solid_and_their_last_values_dashed(weights, entries, drawn):
    ax = pq.plot.kernel_entries(train(weights), entries)
    expected = np.array([KERNELS[:, row, column] for row, column in drawn])
    np.testing.assert_allclose(heights(ax, "-"), expected, atol=1e-12)
    np.testing.assert_allclose(heights(ax, "--"), expected[:, [-1, -1]], atol=1e-12)
    assert legend(ax) == [f"K[{row}, {column}]" for row, column in drawn]


def test_the_heat_map_of_a_run_is_its_last_kernel_centred_on_zero(weights):
    (image,) = pq.plot.kernel(train(weights)).images
    np.testing.assert_allclose(image.get_array(), KERNELS[-1], atol=1e-12)
    assert image.norm(0) == 0.5
    assert image.norm(KERNELS[-1].max()) == pytest.approx(1)


@pytest.mark.parametrize(
    "convert", [list, np.array, jax.numpy.array, lambda m: torch.tensor(m).requires_grad_()]
)
def test_the_heat_map_takes_any_matrix(convert):
    matrix = [[1.0, -2.0, 0.5], [0.0, 3.0, 4.0]]
    assert pq.plot.kernel(convert(matrix)).images[0].get_array().tolist() == matrix


def test_complex_kernels_keep_their_imaginary_parts():
    history = pq.train(state, learning_rate=0.5, steps=4)(np.array([0.7, 0.4]), y=[0.6, 0.8j])
    kernels = np.array([history.kernel(step) for step in range(5)])
    assert abs(kernels[:, 0, 1].imag).min() > 0.01
    ax = pq.plot.kernel_entries(history)
    assert legend(ax) == ["K[0, 0]", "K[1, 1]", "Re K[0, 1]", "Im K[0, 1]"]
    expected = [kernels[:, 0, 0].real, kernels[:, 1, 1].real, kernels[:, 0, 1].real, kernels[:, 0, 1].imag]
    np.testing.assert_allclose(heights(ax, "-"), expected, atol=1e-12)
    np.testing.assert_allclose(pq.plot.kernel(history).images[0].get_array(), abs(kernels[-1]))
    expected = np.linalg.eigvalsh(kernels)[:, [-1, -2]].T
    np.testing.assert_allclose(heights(pq.plot.eigenvalues(history), "-"), expected)


@pytest.mark.parametrize("name", ["eigenvalues", "kernel", "kernel_entries", "loss"])
def test_a_given_axis_is_drawn_on_and_returned(name):
    _, (used, spare) = plt.subplots(2)
    assert getattr(pq.plot, name)(train(), ax=used) is used
    assert used.has_data() and not spare.has_data()
    assert len(plt.get_fignums()) == 1


@pytest.mark.parametrize("name", ["loss", "eigenvalues", "kernel_entries"])
def test_a_run_of_no_steps_is_a_visible_point(name):
    assert getattr(pq.plot, name)(train(steps=0)).lines[0].get_marker() == "o"


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: pq.plot.loss(), ValueError, "no loss to draw"),
        (lambda: pq.plot.loss(forecast()), TypeError, "got Forecast. Pass it as forecasts="),
        (lambda: pq.plot.loss(LOSSES), TypeError, "history must be a History, got ndarray"),
        (lambda: pq.plot.loss(train(), [train()]), TypeError, "forecasts must be .* got History"),
        (lambda: pq.plot.loss(None, forecast(), steps=-1), ValueError, "steps must be"),
        (lambda: pq.plot.loss(None, forecast(), steps=[]), ValueError, "steps must be"),
        (lambda: pq.plot.loss(None, forecast(), steps=np.inf), ValueError, "steps is inf"),
        (lambda: pq.plot.eigenvalues(forecast()), TypeError, "history must be a History, got Forecast"),
        (lambda: pq.plot.kernel_entries(train(), [(0, 4)]), ValueError, "entries must"),
        (lambda: pq.plot.kernel(np.ones((2, 2, 2))), ValueError, r"shape \(2, 2, 2\)"),
        (lambda: pq.plot.kernel([[np.nan]]), ValueError, "must be finite"),
        (lambda: pq.plot.kernel([[1.0]], ax=[None]), TypeError, "ax must be one matplotlib axis, got list"),
    ],
)
def test_bad_input_is_named_and_leaves_no_empty_figure(draw, error, message):
    with pytest.raises(error, match=message):
        draw()
    assert not plt.get_fignums()


def test_importing_the_figures_needs_no_matplotlib():
    code = "import sys; sys.modules['matplotlib'] = None; import pennylane_qntk.plot"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
