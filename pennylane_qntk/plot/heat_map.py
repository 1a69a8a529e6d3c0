"""A kernel as a picture."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pennylane_qntk.plot.canvas import axis_or_new
from pennylane_qntk.results.history import History
from pennylane_qntk.support.arrays import finite_array

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def kernel(matrix_or_history: Any, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a kernel as a heat map with a colour bar.

    Positive entries are red, negative ones blue and zero is white. A complex kernel is drawn by magnitude.

    Args:
        matrix_or_history: A matrix, which need not be square, or a `History`, for its last kernel.
        ax: The axis to draw on. By default, that of a new figure.
    """
    matrix = matrix_or_history.kernel(-1) if isinstance(matrix_or_history, History) else matrix_or_history
    matrix = finite_array(matrix, "matrix_or_history", allow_complex=True)
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"matrix_or_history has shape {matrix.shape}. Pass a History or a non-empty matrix.")
    ax = axis_or_new(ax)
    largest = np.abs(matrix).max() or 1.0
    aspect: Any = "equal" if matrix.shape[0] == matrix.shape[1] else "auto"
    if np.iscomplexobj(matrix):
        image, label = ax.imshow(np.abs(matrix), "Reds", aspect=aspect, vmin=0, vmax=largest), "|kernel|"
    else:
        image, label = ax.imshow(matrix, "RdBu_r", aspect=aspect, vmin=-largest, vmax=largest), "kernel"
    ax.figure.colorbar(image, ax=ax, label=label)
    ax.set(xlabel="column", ylabel="row")
    ax.locator_params(integer=True, min_n_ticks=1)
    return ax
