"""Each rule of the tracer against the library that it stands for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional

import pennylane_qntk as pq
from tests.circuits.probes import plain_jacobian, turning_by
from tests.support.oracle import assert_close

RNG = np.random.default_rng(0)
X, W = RNG.uniform(0.1, 0.9, (4, 4)), np.array([0.37, 0.83, 0.61, 0.19])

UNARY = """sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh exp exp2 expm1 log log2 log10
log1p sqrt square reciprocal abs sign negative deg2rad rad2deg floor ceil trunc isfinite isnan"""
BINARY = "add subtract multiply divide power arctan2 hypot logaddexp maximum minimum fmax fmin fmod remainder"


def check(angles, convert):
    circuit, arguments = turning_by(angles), (convert(X), convert(W))
    assert pq.plan(circuit)(*arguments).tracing == "traced"
    assert_close(pq.jacobian(circuit)(*arguments), plain_jacobian(circuit, *arguments), 1e-7)


LIBRARIES = {"numpy": (np, np.array), "torch": (torch, torch.tensor), "jax": (jnp, jnp.array)}


@pytest.mark.parametrize("library", LIBRARIES)
def test_elementwise_functions(library):
    module, convert = LIBRARIES[library]
    for name in UNARY.split():
        function = getattr(module, name)
        check(lambda x, w, f=function: 0.01 * f(x[:2] * w[:2] + 0.1) * w[2:] + x[2:], convert)
    for name in BINARY.split():
        function = getattr(module, "pow" if name == "power" else name)
        check(lambda x, w, f=function: f(x[:2] * w[:2], x[2:] * w[2:] + 0.1), convert)


@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: special.erf(x * w) + special.expit(x - w),
        lambda x, w: np.arccosh(1.2 + x * w) + np.cbrt(x - 2 - w) + np.heaviside(x - 0.5, 0.5),
        lambda x, w: np.sort(x * w) + np.median(x * w) + np.ptp(x * w) + np.argmin(x),
        lambda x, w: np.cumprod(x * w) + np.trace(np.outer(x, w)) + np.count_nonzero(x > 0.5),
        lambda x, w: [np.linalg.norm(x * w, order) for order in (1, 2, 3, np.inf, -np.inf)],
        lambda x, w: np.tensordot(np.outer(x, w), w, 1) + np.einsum("i,j->j", x, w) + np.inner(x, w),
        lambda x, w: np.kron(x[:2], w[:2]) + np.pad(np.diff(x * w), (0, 1)) + np.average(x * w, weights=x),
        lambda x, w: np.angle(x + 1j * w) + abs((x + 1j * w) ** 3 / (w - 2j)) + np.exp(1j * w * x).imag,
        lambda x, w: np.nan_to_num(np.log(x - 0.5)) * w + divmod(7 * x[0], 2)[1] + round(x[1], 1),
        lambda x, w: w * ((10 * x).astype(int) >> 1 & 1) + ((10 * x).astype(int) << 1),
    ],
)
def test_numpy_functions(angles):
    check(angles, np.array)


def written_through_views(x, w):
    angles = torch.zeros(2, 4, dtype=w.dtype)
    first, second = angles[0], angles[1]
    first += x * w
    second[1:3] = angles.T[0, 0] + w[:2]
    angles[angles > 0.4] = 0.1
    return angles.mul_(2).unsqueeze_(0)


@pytest.mark.parametrize(
    "angles",
    [
        written_through_views,
        lambda x, w: functional.gelu(x - w) + functional.gelu(x - w, approximate="tanh") + functional.silu(w),
        lambda x, w: functional.elu(x - w) + functional.selu(x - w) + functional.leaky_relu(x - w, 0.2),
        lambda x, w: functional.softplus(x - w, 2, 0.5) + functional.hardtanh(x - w, -0.2, 0.2) + w.erf(),
        lambda x, w: (x * w).softmax(0) + (x * w).log_softmax(-1) + (x * w).logsumexp(0),
        lambda x, w: functional.layer_norm(x * w, (4,), w, x) + functional.normalize(x - w, dim=0),
        lambda x, w: (
            torch.lerp(x, w, 0.3) + torch.addcmul(x, w, w, value=2) + torch.addcdiv(x, w, x) + w.rsqrt()
        ),
        lambda x, w: (
            torch.sub(x, w, alpha=3) + (2 - w) + torch.div(x, 0.2, rounding_mode="floor") + (5 * x).frac()
        ),
        lambda x, w: (x * w).sort(descending=True).values + (x * w).median() + (x * w).argsort(),
        lambda x, w: torch.outer(x, w).max(1).values + torch.outer(x, w).min(0, keepdim=True).values,
        lambda x, w: torch.outer(x, w).std(0) + torch.outer(x, w).var(1, unbiased=False) + (x * w).norm(p=1),
        lambda x, w: functional.linear(x[None], torch.outer(w, x), w) + torch.einsum("i,j->j", x, w),
        lambda x, w: functional.pad(x * w, (1, 0), value=0.5)[:4] + (x * w).roll(1).flip(0) + w[[3, 3, 0, 1]],
        lambda x, w: torch.outer(x, w).triu().sum(0) + torch.diag(w) @ x + w.repeat_interleave(2)[1:5],
        lambda x, w: x.scatter(0, torch.tensor([2, 0]), w[:2]) + w.masked_fill(x > 0.5, 1.5),
        lambda x, w: (
            torch.polar(x, w).conj().imag + torch.view_as_real(x + 1j * w).prod(1) + (x + 1j * w).abs()
        ),
        lambda x, w: (
            w * x[0].item() + torch.tensor([x[1], x[0], 0.5, 1.0]) + w * torch.as_tensor(x.numpy() * 2)
        ),
        lambda x, w: w * (x / x.detach().sum()) + w.detach() * w + w.data,
    ],
)
def test_torch_functions(angles):
    check(angles, torch.tensor)


@pytest.mark.parametrize(
    "angles",
    [
        lambda x, w: jax.nn.relu(x - w) + jax.nn.softplus(x - w) + jax.nn.sigmoid(w) + jax.nn.gelu(x - w),
        lambda x, w: jax.nn.softmax(x * w) + jnp.std(x * w) + jnp.linalg.norm(x - w) + jnp.cumsum(x * w),
        lambda x, w: w.at[1].set(x[0]).at[2:].add(x[:2]).at[0].multiply(x[3]),
        lambda x, w: jnp.pad(x * w, (1, 0))[:4] + jnp.roll(w, 1)[::-1] + w[jnp.array([3, 3, 0, 1])],
        lambda x, w: jnp.einsum("ij,kj->ik", jnp.outer(x, w), jnp.outer(w, w))[0] + jnp.tile(x[:2], 2),
        lambda x, w: jax.lax.cond(x[0] > 0.5, jnp.sin, lambda v: 2 * v, w) + jnp.sort(x * w) + jnp.argmax(x),
        lambda x, w: jax.lax.scan(lambda total, v: (total * v + 0.1, total), 1.0, x * w)[1],
        lambda x, w: jax.lax.fori_loop(0, 3, lambda k, v: jnp.sin(v) + x[k], w),
        lambda x, w: jax.jit(jnp.tanh)(x * w) * jax.lax.stop_gradient(w) + jnp.round(3 * x) + x // 0.3,
    ],
)
def test_jax_functions(angles):
    check(angles, jnp.array)


@pytest.mark.parametrize(
    "function",
    [
        np.expm1,
        np.log1p,
        special.erf,
        np.tanh,
        np.linalg.norm,
        lambda v: np.maximum(v, 0.3) ** 2,
        lambda v: v % 0.2,
    ],
)
def test_second_derivatives(function):
    circuit = turning_by(lambda x, w: function(x * w) * w)
    direction, step = np.array([0.3, -0.5, 0.2, 0.7]), 1e-5
    ahead, behind = (pq.jacobian(circuit)(X, W + sign * step * direction) for sign in (1, -1))
    expansion = pq.linearize(circuit, order=2)(X, W)
    bend = expansion.jacobian(W + direction) - expansion.jacobian(W)
    assert_close(bend, (ahead - behind) / (2 * step), 1e-7)
