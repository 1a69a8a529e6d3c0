"""What people write between a circuit's arguments and its gates, as templates for each array library.

Every vector has four entries. In a template, `A` is the latest vector, `B` an earlier one, `S` a number
computed from `A`, `V` the result and `U` a spare name. `I` and `J` are indices, `C` a factor, `L` a level
that grid data hits exactly, and `lib` the library. A template that never names `V` is an expression for it.
"""

import textwrap
from typing import NamedTuple


class Vocabulary(NamedTuple):
    """`steps` take any vector. People apply `data_steps` to data alone: they drop derivatives."""

    module: str
    numbers: list[str]
    steps: list[str]
    data_steps: list[str]
    stops: list[str]


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


def _blocks(text):
    return textwrap.dedent(text).strip().split("\n\n")


_NUMBERS = _lines("""
    A[I]
    A[I] * B[J]
    A[-1] - A[0]
    lib.sum(A)
    lib.mean(A)
    lib.max(A)
    lib.min(A)
    lib.std(A)
    lib.var(A)
    lib.prod(A)
    lib.linalg.norm(A)
    lib.sqrt(lib.sum(A**2))
    lib.sum(A > L)
    lib.dot(A, B)
    lib.argmax(A)
    A[lib.argmin(A)]
    sum(A)
    max(A)
    min(A[0], A[1])
    sum(p * q for p, q in zip(A, B))
    len(A)
""")

_METHOD_NUMBERS = _lines("""
    A.sum()
    A.mean()
    A.std()
    A.var()
    A.max()
    A.min()
    A.prod()
    A.argmax()
    A[B.argmax()]
    A[1:].mean()
    abs(A).max()
    (A >= L).sum()
    A @ B
    A.reshape(2, 2).trace()
""")

_STEPS = _lines("""
    A - S
    A * S
    A + C * S
    A / (1 + abs(S))
    A / (S + 1e-6)
    A / S
    (A > S) * B
    lib.where(A >= S, A, B)
    lib.sin(A) + S
    C * A + L
    np.pi * A
    A / 255
    1 - A
    -A
    A * B
    A + B
    A - B
    A**2
    A**3 / 3
    2.0**A
    abs(A) ** 0.5
    1 / (1 + A * A)
    abs(A - L)
    A % 0.1
    A % 0.25 * 4
    A % 2
    A % (2 * np.pi)
    (A + np.pi) % (2 * np.pi) - np.pi
    A // 0.1 / 10
    A // 2
    lib.sin(C * A)
    lib.cos(np.pi * A)
    lib.tan(A / 4)
    lib.tanh(A)
    lib.sinh(A / 2)
    lib.exp(-A * A)
    1 / (1 + lib.exp(-A))
    lib.exp(A) / lib.sum(lib.exp(A))
    lib.log(1 + A * A)
    lib.log1p(abs(A))
    lib.log2(abs(A) + 1)
    lib.expm1(A / 4)
    lib.sqrt(A)
    lib.sqrt(abs(A) + 0.1)
    lib.square(A)
    lib.abs(A)
    lib.sign(A) * B
    lib.arctan(A)
    lib.arcsin(lib.clip(A, -0.9, 0.9))
    lib.arccos(lib.tanh(A) / 2)
    lib.arctan2(A, B)
    lib.hypot(A, B)
    lib.floor(10 * A) / 10
    lib.ceil(4 * A) / 4
    lib.round(A * 2) / 2
    A - lib.floor(A)
    lib.clip(A, 0, 1)
    lib.clip(A, -L, L)
    lib.maximum(A, B)
    lib.minimum(A, C * B)
    lib.where(A > L, A, C * B)
    lib.where(A == 0, 1.0, A)
    lib.where(A != 0, B / A, 0.0)
    lib.where(A <= L, 0.0, np.pi)
    lib.where(lib.log(A) < 0, A, B)
    lib.nan_to_num(B / A, posinf=1.0, neginf=-1.0)
    (A > L) * np.pi
    A > L
    A * (A >= L)
    A * ((A > 0) & (B < 1))
    ((A < L) | (A == B)) * C
    ~(A > L) * B
    lib.cumsum(A, 0)
    lib.cumprod(A, 0)
    lib.roll(A, 1)
    lib.flip(A, (0,))
    A[lib.argsort(B)]
    A / lib.linalg.norm(A)
    (A - lib.mean(A)) / (lib.std(A) + 0.01)
    (A - lib.min(A)) / (lib.max(A) - lib.min(A))
    lib.stack([A[1], A[0] * A[1], B[2], A[3] - A[2]])
    lib.stack([lib.sin(p) for p in A])
    lib.sum(lib.stack([A, B]), 0)
    lib.concatenate([A[2:], B[:2]])
    lib.concatenate([A[:1], lib.diff(A)])
    lib.tile(A[:2], (2,))
    lib.kron(A[:2], B[2:])
    lib.outer(A, B)[I]
    lib.diag(lib.outer(A, B))
    lib.reshape(lib.reshape(A, (2, 2)).T, (4,))
    lib.matmul(lib.outer(A, B), A) / 4
    lib.einsum("i,j->i", A, B)
    lib.ones_like(A) * L + A
    lib.zeros_like(A) + B
    (A[:, None] * B[None, :])[J]
    A if S > L else B
    A * C if A[I] == 0 else A
    A / 2 if lib.any(A > 1) else A
    A if lib.all(A >= 0) else abs(A)
    A if hasattr(A, "shape") else 2 * A
    2 * A if isinstance(A, (list, tuple)) else A
    A if isinstance(A, numpy.ndarray) else C * A
    lib.tanh(A) if torch.is_tensor(A) else A
    A[0] * B if A.ndim == 1 else B
    A / A.shape[-1]
""") + _blocks("""
    if A[I] > L:
        V = A - B
    elif A[J] < 0:
        V = -A
    else:
        V = C * A

    V = A
    if S >= L:
        qp.RZ(A[I], 0)

    V = A
    for U in A[:2]:
        if U != 0:
            qp.RX(U, 0)

    V = A
    for _ in range(3):
        if lib.max(abs(V)) > 0.5:
            V = V / 2

    try:
        V = A / (lib.std(A) + 0.1)
    except Exception:
        V = A

    try:
        V = A * A[4]
    except IndexError:
        V = C * A

    U, _, _, V = A
    V = B * U + V

    V = A * 1
    V += B
    V *= 2

    V = A * 1.0
    U = V
    U -= L

    U = A[I] * 1.0
    qp.RX(U, 0)
    U += 1
    V = A * U

    U = 0
    for p in A:
        U += p * p
    V = A / (1 + U)
""")

_METHOD_STEPS = _lines("""
    (A - A.mean()) / A.std()
    A / A.max()
    A - A.min()
    A.cumsum(0)
    A.clip(0, L)
    A.round()
    A[A.argsort()]
    A.reshape(2, 2).T.reshape(-1)
    A.reshape(2, 2).swapaxes(0, 1).flatten()
    (A.reshape(2, 2) @ B.reshape(2, 2)).ravel()
    (A.reshape(2, 2) - A.reshape(2, 2).mean(0)).ravel()
    A[None].squeeze() * C
    A * A[B > L].sum()
    A * 2 if (A > L).any() else A
""") + _blocks("""
    try:
        V = A / (A.var() + 1)
    except (AttributeError, TypeError):
        V = A
""")

_WRITES = _blocks("""
    V = lib.zeros_like(A)
    V[I] = B[J]
    V[1:3] += A[:2]

    V = lib.ones_like(A)
    V[I] = 0
    V = V * A

    V = lib.empty_like(A)
    for k in range(4):
        V[k] = A[k] * B[3 - k]

    V = lib.full_like(A, 0.5)
    V[::2] = A[1::2]

    V = lib.zeros(4)
    V[:2] = A[2:]
    V[2:] = B[:2]

    V = A * 1
    V[V < L] = 0

    V = A * 1.0
    V[B > L] *= C

    V = A + 0
    V[0], V[1] = V[1], V[0]

    V = A * 1.0
    U = V[:2]
    U *= C

    V = A * 1.0
    U = V.reshape(2, 2)
    U[1, 0] = L

    V = A * 1.0
    V.reshape(2, 2).T[0] += 1

    U = A * 1.0
    V = U[:]
    U[I] = B[J]

    V = lib.zeros_like(A)
    for U in V.reshape(2, 2):
        U += A[:2]

    V = A * 1.0
    qp.RX(V[I], 0)
    V[I] += 1

    V = A * 1.0
    V[[0, 2]] = V[[2, 0]]

    V = lib.zeros_like(A)
    V[lib.argmax(A)] = 1
""")

_DATA_WRITES = _blocks("""
    A *= 2
    V = A

    A[I] = 0
    V = A

    A -= A.mean()
    V = A

    V = A
    A[A > L] = L

    U = A[1:]
    U += 1
    V = A
""")

_DATA_STEPS = _lines("""
    A * float(A[I])
    A * math.cos(A[I])
    A + int(2 * A[I])
    A * [0.5, 1.0, 2.0][int(abs(A[I])) % 3]
    A * B[lib.argmax(A)]
    A if A[I] else B
    ~A
    A & (B > 0)
    (A >> 1) + (A & 1)
    A + A
    A * 3 - 2
""") + _blocks("""
    try:
        V = A * (1 / float(A[I]))
    except ZeroDivisionError:
        V = A
""")

_NUMPY_LIKE_STEPS = _lines("""
    A[::-1]
    lib.sort(A)
    lib.sort(A)[::-1] - A
    lib.maximum(A, 0)
    lib.minimum(A, L)
    lib.mod(A, 0.5)
    lib.fmod(A, 0.3)
    lib.power(A, 2)
    lib.round(A, 1)
    lib.rint(4 * A) / 4
    lib.trunc(3 * A)
    lib.sinc(A)
    lib.deg2rad(90.0 * A)
    lib.logaddexp(A, B)
    lib.heaviside(A - L, 0.5)
    lib.isclose(A, L) + A
    lib.array([A[0], A[1] ** 2, B[2], 1.0])
    lib.array([p * q for p, q in zip(A, B)])
    lib.hstack([A[1:], B[0]])
    lib.append(A[:3], L)
    lib.pad(A[:2], 1, mode="constant")
    lib.repeat(A[:2], 2)
    lib.vstack([A, B]).mean(axis=0)
    lib.take(A, lib.array([3, 0, 0, 1]))
    lib.tril(lib.ones((4, 4))) @ A
    lib.dot(A, lib.eye(4)[::-1])
    lib.tensordot(lib.outer(A, B), B, axes=1)
    lib.linspace(0, 1, 4) * A
    lib.arange(4) * A / 4
    lib.convolve(A, lib.array([0.25, 0.5, 0.25]), mode="same")
    lib.interp(A, lib.array([0.0, 0.5, 1.0]), lib.array([0.0, 1.0, 0.5]))
    lib.select([A < 0, A > L], [-A, 2 * A], 0.0)
    lib.polyval(lib.array([0.5, -1.0, 0.2]), A)
    lib.real(lib.exp(1j * A))
    lib.abs(lib.fft.fft(A))
    lib.atleast_2d(A)[0]
    lib.asarray(A) * C
    A - lib.median(A)
    A / (A.std(ddof=1) + 0.1)
    A / (lib.linalg.norm(A, 1) + 0.1)
    A.astype(float)
    A.astype("float32") * C
    (A > L).astype(float)
    (A >= L).astype(int) - B
    A.astype(B.dtype)
    A.copy() / A.size
    A.repeat(2)[2:6]
    A / 255 if A.dtype == np.uint8 else A
    A / 4 if lib.issubdtype(A.dtype, lib.integer) else A
    A if A.dtype == np.float64 else A / 2
""")

_NUMPY_LIKE_DATA_STEPS = _lines("""
    (A * 10).astype(int) / 10
    A.astype(bool) * C
    (abs(A) * 100).astype("uint8") / 255
    lib.asarray(A, dtype=float)
    lib.array(A, dtype="float32")
    lib.array(A.tolist())
    lib.digitize(A, lib.array([0.1, 0.5, 1.0]))
    lib.eye(4)[lib.argmax(A)]
    A * lib.count_nonzero(A)
    A * A[I].item()
""")

NUMPY = Vocabulary(
    "np",
    _NUMBERS + _METHOD_NUMBERS + ["np.ptp(A)", "np.average(A, weights=[1, 2, 3, 4])", "np.percentile(A, 75)"],
    _STEPS
    + _METHOD_STEPS
    + _NUMPY_LIKE_STEPS
    + _WRITES
    + _lines("""
        A[[2, 0, 3, 1]]
        A * [1, 0.5, 2, -1]
        np.array(sorted(A))
        np.r_[A[2:], B[:2]]
        A if type(A) is np.ndarray else C * A
        A * C if isinstance(A[0], float) else A
        A * C if np.isscalar(A[0]) else A
        np.divide(B, A, out=np.zeros(4), where=A != 0)
    """)
    + _blocks("""
        V = A.copy()
        V.sort()

        V = A * 1.0
        np.clip(V, 0, L, out=V)

        V = A * 1.0
        V[::-1][I] = L

        V = A * 1.0
        V.ravel()[I] = 0
        V.flatten()[J] = 1

        V = np.array(A)
        V[I] = 1
        V = V + A

        V = A * 1.0
        V[1:] += V[:-1]

        V = np.zeros_like(A, dtype=float)
        V.fill(L)
        np.add.at(V, [0, 0, 2, 3], A)
    """),
    _DATA_STEPS
    + _NUMPY_LIKE_DATA_STEPS
    + _DATA_WRITES
    + _blocks("""
        U = np.asarray(A, dtype=float)
        U *= 2
        V = A

        try:
            with np.errstate(all="raise"):
                V = np.log(A)
        except FloatingPointError:
            V = A
    """),
    [],
)

_QP_STOPS = ["qp.math.detach(A) * B", "A - C * qp.math.detach(A)", "A / (1 + qp.math.detach(A[I]) ** 2)"]

QP_NUMPY = NUMPY._replace(stops=_QP_STOPS)

QP_MATH = Vocabulary(
    "qp.math",
    [*_NUMBERS, "qp.math.norm(A)", "qp.math.shape(A)[0]", "qp.math.tensordot(A, B, axes=1)"],
    _STEPS
    + _lines("""
        qp.math.cast(A, "float64")
        qp.math.cast(A, "float32") * C
        qp.math.cast_like(A > L, B) + A
        qp.math.cast_like(A, B)
        qp.math.convert_like(numpy.array([1.0, 0.5, 2.0, -1.0]), A) * A
        qp.math.asarray(A) * C
        qp.math.take(A, [3, 0, 0, 1])
        qp.math.gather(A, [1, 0, 3, 2])
        qp.math.hstack([A[1:], B[:1]])
        qp.math.flatten(qp.math.T(qp.math.reshape(A, (2, 2))))
        qp.math.squeeze(qp.math.expand_dims(A, 0)) * C
        qp.math.stack(qp.math.unstack(A)[::-1])
        qp.math.mean(qp.math.vstack([A, B]), axis=0)
        qp.math.dot(qp.math.diag(A), B)
        qp.math.multiply(A, B)
        qp.math.add(A, B)
        qp.math.power(A, 2)
        qp.math.mod(A, 0.5)
        qp.math.real(qp.math.exp(1j * A))
        qp.math.scatter_element_add(A * 1.0, [I], B[J])
        qp.math.set_index(A * 1.0, I, L)
        A if qp.math.allclose(A[I], 0) else A / A[I]
        A if qp.math.get_interface(A) == "numpy" else C * A
        A * C if qp.math.get_dtype_name(A) == "float32" else A
        A * C if qp.math.ndim(A) == 1 else A
        A if qp.math.is_abstract(A) else C * A
    """),
    [*_DATA_STEPS, 'qp.math.cast(A * 10, "int64") / 10', "qp.math.convert_like(qp.math.toarray(A) * C, A)"],
    _QP_STOPS,
)

TORCH = Vocabulary(
    "torch",
    _NUMBERS
    + _METHOD_NUMBERS
    + _lines("""
        A.norm()
        A.norm(p=1)
        A.median()
        A.std(unbiased=False)
        A.abs().amax()
        A.max(0).values
        A.min(dim=0)[0]
        A.logsumexp(0)
        A.numel()
    """),
    _STEPS
    + _METHOD_STEPS
    + _WRITES
    + _lines("""
        A.sin() * B.cos()
        A.pow(2).add(L).sqrt()
        A.mul(C).tanh()
        A.sigmoid()
        A.clamp(min=0)
        A.clamp(-L, L)
        A.flip(0)
        A.sort().values
        torch.sort(A, descending=True)[0]
        A.topk(2).values.repeat(2)
        A.repeat(2)[1:5]
        A[:2].repeat_interleave(2)
        A.view(2, 2).t().reshape(-1)
        A.view(2, 2).transpose(0, 1).contiguous().view(-1)
        A.view(2, 2).permute(1, 0).flatten()
        A.unsqueeze(0).expand(2, 4).sum(dim=0)
        (A.view(2, 2) / (1 + A.view(2, 2).abs().sum(dim=1, keepdim=True))).view(4)
        A.masked_fill(B > L, 0)
        A.float()
        A.double()
        A.to(B.dtype)
        A.type_as(B) * B
        (A > L).float()
        A[[2, 0, 3, 1]]
        A[torch.tensor([1])] * B
        A.gather(0, torch.tensor([3, 0, 0, 1]))
        A * torch.tensor([1.0, 0.5, 2.0, -1.0])
        A * torch.arange(4) / 4
        A + torch.linspace(0, 1, 4)
        A + A.new_ones(4)
        A / A.size(0)
        torch.cat([A[1:], B[:1]])
        torch.cat(A.chunk(2)[::-1])
        torch.stack(A.unbind()[::-1])
        torch.relu(A)
        torch.sigmoid(A) * np.pi
        torch.softmax(A, dim=0)
        torch.erf(A)
        torch.atan2(A, B)
        torch.remainder(A, 0.3)
        torch.fmod(A, 0.3)
        torch.frac(3 * A)
        torch.div(A, 0.25, rounding_mode="floor")
        torch.round(A, decimals=1)
        torch.lerp(A, B, 0.25)
        torch.rsqrt(A * A + 1)
        torch.nn.functional.normalize(A, dim=0)
        torch.nn.functional.softplus(A)
        torch.nn.functional.gelu(A)
        torch.nn.functional.leaky_relu(A, 0.1)
        torch.nn.functional.layer_norm(A, (4,))
        torch.nn.functional.pad(A[:2], (1, 1))
        torch.nn.functional.linear(A, torch.outer(B, B))
        A if isinstance(A, torch.Tensor) else C * A
        A / 255 if A.dtype == torch.uint8 else A
        A if A.is_floating_point() else A / 4
        A if A.dim() == 1 else A[0]
    """)
    + _blocks("""
        V = A.clone()
        V.mul_(2).add_(1)

        V = A.clone()
        V.clamp_(0, 1)

        V = A * 1.0
        V[:2].zero_()

        V = A * 1.0
        U = V[I]
        U += 1

        V = A.new_zeros(4)
        V[1:].copy_(A[:3])
    """),
    _DATA_STEPS
    + _DATA_WRITES
    + _lines("""
        (A * 10).long() / 10
        A.int() + A
        A.bool() * C
        A * A[I].item()
        torch.tensor(A.tolist())
        torch.tensor([A[1], A[0], A[3], A[2]])
        torch.from_numpy(numpy.tanh(A.numpy() * 1.0))
        torch.as_tensor(A, dtype=torch.float32)
        torch.nn.functional.one_hot(A.argmax(), 4)
        torch.bucketize(A, torch.tensor([0.1, 0.5, 1.0]))
        A.detach().cpu()
    """),
    _lines("""
        A.detach() * B
        A + (torch.round(A) - A).detach()
        A / (1 + A.detach().abs().max())
        A.data + B
    """)
    + _blocks("""
        with torch.no_grad():
            U = 1 + A.abs().sum()
        V = A / U
    """),
)

JAX = Vocabulary(
    "jnp",
    _NUMBERS + _METHOD_NUMBERS + ["jax.nn.logsumexp(A)"],
    _STEPS
    + _METHOD_STEPS
    + _NUMPY_LIKE_STEPS
    + _lines("""
        A.at[I].set(0)
        A.at[I].add(B[J])
        A.at[:2].multiply(2)
        jnp.zeros_like(A).at[1:].set(B[:3])
        jnp.zeros(4).at[jnp.argmax(A)].set(1) * A
        A * A[7]
        jax.nn.relu(A)
        jax.nn.sigmoid(A)
        jax.nn.softmax(A)
        jax.nn.softplus(A)
        jax.nn.gelu(A)
        jax.vmap(jnp.sin)(A)
        jax.lax.select(A > L, A, -A)
        jax.lax.cond(A[I] > L, jnp.sin, jnp.cos, A)
        A if isinstance(A, jax.Array) else C * A
        A if isinstance(A, jnp.ndarray) else C * A
    """),
    _DATA_STEPS
    + _NUMPY_LIKE_DATA_STEPS
    + ["jax.nn.one_hot(jnp.argmax(A), 4)", "jnp.array(numpy.tanh(A * 1.0))"],
    _lines("""
        jax.lax.stop_gradient(A) * B
        A + jax.lax.stop_gradient(jnp.round(A) - A)
        A / (1 + jax.lax.stop_gradient(jnp.abs(A).max()))
    """),
)

# How a vector `A` from the data meets a vector `B` from the weights.
MIXTURES = _lines("""
    A * B
    B * A
    A + B
    B - A
    A * B[I] + B[J]
    B * A + B[I]
    lib.sin(B + A)
    B / (1 + A * A)
    lib.where(A > L, B, -B)
    B * A[I] + A
    B + lib.sum(B * A)
""")

# The same for NumPy data and the weights of another library.
FOREIGN_MIXTURES = _lines("""
    B * lib.asarray(A)
    B + lib.asarray(A)
    B * A
    B * A[I] + A[J]
    lib.stack([B[k] * A[k] for k in range(4)])
    lib.stack([p + q for p, q in zip(A, B)])
""")
