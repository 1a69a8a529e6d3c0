"""Ordinary one-line habits give the plain QNode's outputs and Jacobian, most of them from one reading.

The last expression of each line gives the gate angles, from a sample `x` and weights `w` of four entries.
"""

import numpy as np
import pytest

from tests.habits.scripts import Script, draw_data
from tests.habits.verdicts import judge

# By the libraries of the data and the weights, and the dtype of the data.
TRACED = {
    ("numpy", "numpy", "float64"): """
        np.pi * x + w
        np.arcsin(np.clip(x, -1, 1)) * w
        np.arctan(x**2) + w
        np.tanh(w * x + w[0])
        1 / (1 + np.exp(-w * x))
        np.exp(w * x) / np.exp(w * x).sum()
        np.log1p(np.abs(x)) * w
        np.log1p(x * 1e-15) * 1e15 * w
        np.sqrt(x**2 + w**2)
        np.arctan2(0 - x, -1.0) * w
        np.maximum(w * x, 0)
        np.sign(x) * w
        np.deg2rad(180 * x) + w
        x / (x.std() + 0.1) * w
        (x - x.mean()) / (np.var(x, ddof=1) + 0.1) + w
        (w + x) / (w + x).std()
        (x - x.min()) / (np.ptp(x) + 0.1) * w
        (w + x) / np.linalg.norm(w + x)
        x / (1 + np.abs(x).max()) * w
        np.cumsum(w * x)
        np.prod(np.cos(x)) * w
        np.sort(x) * w
        np.median(x) + w
        np.diff(x) * w[1:]
        np.roll(x, 1) * x * w
        x[::-1] * w
        x[[0, 2]] * w[-2:]
        x.reshape(2, 2).T @ w[:2]
        x.reshape(2, 2).mean(axis=0) + w[::2]
        np.outer(x[:2], w[2:])
        np.einsum("ij,j->i", w.reshape(2, 2), x[:2])
        np.dot(w, x)
        np.kron(x[:2], w[:2])
        np.concatenate([x[:2], w[2:]])
        np.stack([x, w]).sum(axis=0)
        np.array([x[0] * w[0], (np.pi - x[1]) * (np.pi - x[2])])
        np.tile(x[:2], 2) + np.repeat(w[:2], 2)
        np.pad(x[:3], (0, 1)) * w
        sum(a * b for a, b in zip(x, w))
        np.where(x > 0.3, w, -w)
        np.where(np.log(x) <= 0, 1.0, 2.0) * w
        (x >= 0.5) * np.pi + w
        ((x > 0) & (x < 0.7)).astype(float) * w
        np.floor(10 * x) * w
        np.round(x * 5) * w
        10 * (x % 0.1) * w
        x // 0.1 * w
        (w + 7 * x) % (2 * np.pi)
        x.astype(np.float32) * w
        np.asarray(x) * w
        w * x if x[0] > 0.2 else w - x
        max(x) * w
        w * x if x.ndim == 1 and len(x) == 4 else w
        w * x if isinstance(x, np.ndarray) else w
        v = x.copy(); v[0] = 0; v * w
        v = np.zeros_like(w); v[:2] = x[2:]; v + w
        v = np.ones_like(w).reshape(2, 2); v[0][1] = 0; v.ravel() * w * x
        v = w * x; u = v[1:]; u += 1; v
        v = w + x; u = v; u *= 2; v
        x *= 2; x + w
    """,
    ("numpy", "numpy", "float32"): """
        np.pi * x * w
        (x > 0.1) * np.pi + w
        np.floor(10 * x) * w
        np.where(x == 0.3, w, x)
        (w + x) / np.linalg.norm(w + x)
        w * x if x.dtype == np.float32 else w
    """,
    ("numpy", "numpy", "int64"): """
        np.pi * x + w
        x / 3 * w
        x // 2 * w
        (-1) ** (x % 2) * w
        (x / 4 if np.issubdtype(x.dtype, np.integer) else x) * w
    """,
    ("numpy", "numpy", "uint8"): """
        x / 255 * w
        x.astype(float) / 255 + w
        (x > 127) * w
        (x / 255 if x.dtype == np.uint8 else x) * w
    """,
    ("numpy", "numpy", "bool"): """
        np.pi * x + w
        ~x * w
        np.where(x, w, -w)
        (2 * x - 1) * w
        x.sum() * w
    """,
    ("autograd", "autograd", "float64"): """
        np.sin(w * x)
        np.dot(w, x)
        (w + x) / np.linalg.norm(w + x)
        (w + x) / np.std(w + x)
        np.array([w[0] * x[0], w[1] + x[1]])
        np.where(x > 0.3, w, -w)
        np.hstack([w[:2], x[:2]])
        qp.math.cos(w) * qp.math.sum(x)
        qp.math.stack([w[0] * x[1], w[2] - x[3]])
        qp.math.detach(w) * x + w
    """,
    ("torch", "torch", "float32"): """
        torch.pi * x + w
        torch.tanh(x) * np.pi / 2 + w
        torch.sigmoid(w * x)
        (w * x).tanh()
        x.abs().sqrt() * w
        x.pow(2).mul(w)
        torch.relu(w * x)
        torch.softmax(w * x, dim=-1)
        torch.atan2(x, w)
        torch.acos(x.clamp(-1, 1)) * w
        torch.erf(w * x)
        torch.nn.functional.normalize(w + x, dim=-1)
        torch.nn.functional.softplus(w * x)
        torch.nn.functional.linear(x[:2], w.view(2, 2))
        x / (x.std() + 0.1) * w
        (w + x) / (w + x).std()
        x.var() * w
        (x - x.mean(dim=-1, keepdim=True)) * w
        (w + x) / (w + x).norm()
        x / (1 + x.abs().max()) * w
        x.max(dim=0).values * w
        x.median() + w
        x.sort().values * w
        torch.cumsum(w * x, dim=0)
        x.repeat(2)[1:5] * w
        x[:2].repeat_interleave(2) * w
        x.flip(0) * w
        torch.roll(x, 1) * w
        x[..., :2] * w[2:]
        x.view(2, 2).t() @ w[:2]
        x.unsqueeze(0).expand(2, -1).sum(0) * w
        torch.stack([x, 2 * x])[torch.tensor([1])].sum(0) * w
        torch.cat([x[:2], w[2:]])
        torch.einsum("i,i->", w, x)
        torch.outer(x[:2], w[:2])
        x * torch.tensor([1.0, 2.0, 3.0, 4.0]) + w
        torch.where(x > 0.3, w, -w)
        (x > 0.1) * np.pi + w
        (x > 0.5).float() * w
        w.masked_fill(x < 0, 0.0)
        torch.floor(x * 10) * w
        torch.round(x * 5) * w
        10 * (x % 0.1) * w
        x.double() * w
        x.to(w.dtype) * w / x.size(0)
        w * x if x[0] > 0.2 else w - x
        w * x if torch.is_tensor(x) else w
        w * x if isinstance(x, torch.Tensor) else w
        v = x.clone(); v[0] = 0; v * w
        v = torch.zeros_like(w); v[:2] = w[2:] * x[:2]; v
        v = w * x; v[1:].add_(1); v
        v = w + x; u = v[0]; u += 1; v
        w.detach() * x + w
        x.detach() * w
        qp.math.sin(w) * qp.math.mean(x)
    """,
    ("torch", "torch", "float64"): """
        (w + x) / torch.linalg.norm(w + x)
        x.float() * w
        torch.floor(x * 10) * w
    """,
    ("torch", "torch", "int64"): """
        x * torch.pi + w
        x.float() / 3 * w
    """,
    ("torch", "torch", "uint8"): """
        x / 255 * w
        (x / 255 if x.dtype == torch.uint8 else x) * w
    """,
    ("torch", "torch", "bool"): """
        ~x * w
        torch.where(x, w, -w)
    """,
    ("numpy", "torch", "float64"): """
        w * torch.as_tensor(x)
        torch.stack([w[0] * x[0], w[1] + np.sin(x[1])])
    """,
    ("jax", "jax", "float64"): """
        jnp.pi * x + w
        jnp.tanh(w * x)
        jnp.arccos(jnp.clip(x, -1, 1)) * w
        jax.nn.relu(w * x)
        jax.nn.sigmoid(w * x)
        jax.nn.softmax(w * x)
        (w + x) / jnp.linalg.norm(w + x)
        (w + x) / (w + x).std()
        (x - x.mean()) * w
        jnp.max(x) * w
        jnp.cumsum(w * x)
        jnp.dot(w, x)
        jnp.einsum("ij,j->i", w.reshape(2, 2), x[:2])
        jnp.concatenate([x[:2], w[2:]])
        jnp.array([w[0] * x[0], w[1] + x[1]])
        jnp.where(x > 0.3, w, -w)
        jnp.floor(10 * x) * w
        10 * (x % 0.1) * w
        x.at[0].set(0) * w
        jnp.zeros(4).at[:2].add(w[2:] * x[:2])
        jax.lax.stop_gradient(w) * x + w
        w * x if isinstance(x, jax.Array) else w
        qp.math.sin(w) * qp.math.mean(x)
    """,
    ("jax", "jax", "float32"): """
        jnp.sin(w * x)
        (x > 0.1) * jnp.pi + w
    """,
    ("numpy", "jax", "float64"): """
        jnp.sin(w * x)
        w * np.tanh(x)
        jnp.dot(jnp.asarray(x), w)
    """,
}

# These take numbers out of their arrays, index by data or lean on a dtype's limits, so they may be slow.
ANSWERED = {
    ("numpy", "numpy", "float64"): """
        math.cos(x[0]) * w
        float(x[1]) * w
        w[np.argmax(x)] * x
        w[np.argsort(x)]
        w[x > 0.3].sum() + x
        v = x.copy(); v[v < 0] = 0; v * w
        v = np.zeros(4); v[:2] = x[2:]; v * w
        v = np.zeros(4); v[:2] = w[2:]; v * x
        v = np.asarray(x, dtype=float); v *= 2; x * w
        (10 * x).astype(int) * w
        np.interp(x, [0, 0.5, 1], [0, 1, 0]) * w
        np.abs(np.fft.fft(x)) * w
        w * x if type(x) is np.ndarray else w
    """,
    ("numpy", "numpy", "int64"): """
        w[x]
        v = np.zeros_like(x); v[:] = x / 2; v * w
    """,
    ("numpy", "numpy", "uint8"): """
        (x + x) / 255 * w
        (x - 128) / 128 * w
    """,
    ("numpy", "numpy", "bool"): """
        w[x].sum() + w
        (x + x[::-1]) * w
    """,
    ("autograd", "autograd", "float64"): """
        v = x[0]; qp.RY(v, 0); v += 1; v * w
    """,
    ("torch", "torch", "float32"): """
        x[0].item() * w
        torch.tensor([x[1], x[0]]) * w[:2]
        torch.from_numpy(np.sin(x.numpy())) * w
        w[x.argmax()] * x
        v = x.clone(); v[v < 0] = 0; v * w
        v = torch.zeros(4); v[:2] = w[2:] * x[:2]; v
        v = w[0] * x[0]; qp.RY(v, 0); v += 1; v * w
    """,
    ("jax", "jax", "float64"): """
        float(x[0]) * w
        w[jnp.argmax(x)] * x
        w * x if x[0] > 0.2 else w - x
    """,
}

GATES = """\
for k, angle in enumerate(angles.reshape(-1)):
    (qp.RX, qp.RY)[k % 2](angle, 0)"""


def cases(table):
    return [
        pytest.param(line.strip(), *arguments, id=f"{'-'.join(arguments)}: {line.strip()}")
        for arguments, lines in table.items()
        for line in lines.strip().splitlines()
    ]


def script_of(line, data_library, weight_library, dtype):
    """Eight samples on a grid follow two generic ones. The weights are single only beside single data."""
    rng = np.random.default_rng(1)
    data = np.concatenate([draw_data(rng, dtype, "generic", 2), draw_data(rng, dtype, "tenths", 8)])
    data[-1, :2] = np.array([0.1, 0]).astype(dtype)
    data[-2, :3] = np.array([-0.7, 0.3, 0.7] if dtype.startswith("float") else 1).astype(dtype)
    weights = np.array([[0.37, -0.83, 1.13, 0.59], [-0.21, 0.47, 0.93, -0.67]])
    weights = weights.astype("float32" if dtype == "float32" else "float64")
    *statements, angles = line.split("; ")
    body = "\n".join([*statements, f"angles = {angles}", GATES])
    earlier = np.resize(data[:2], data.shape), weights[1]
    return Script(line, body, data_library, weight_library, (data, weights[0]), earlier)


@pytest.mark.parametrize(("line", "data_library", "weight_library", "dtype"), cases(TRACED))
def test_habit_is_right_and_traced(line, data_library, weight_library, dtype):
    verdict = judge(script_of(line, data_library, weight_library, dtype))
    assert verdict.outcome == "right", verdict.detail
    assert verdict.tracing == "traced"


@pytest.mark.parametrize(("line", "data_library", "weight_library", "dtype"), cases(ANSWERED))
@pytest.mark.falls_back("read as")
def test_habit_is_right(line, data_library, weight_library, dtype):
    verdict = judge(script_of(line, data_library, weight_library, dtype))
    assert verdict.outcome == "right", verdict.detail
