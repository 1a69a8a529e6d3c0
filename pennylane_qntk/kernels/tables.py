"""The base class that checks an estimator's samples and labels, which may be data frames."""

from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils import check_consistent_length, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from pennylane_qntk.inputs.data import require_same_index
from pennylane_qntk.inputs.frames import Names, as_frame, column_names, column_order, row_index
from pennylane_qntk.inputs.weights import leaves_of
from pennylane_qntk.support.arrays import Array, finite_array, require_unmasked


class TableEstimator(BaseEstimator):
    """An estimator that matches columns by name, and refuses masks and rows that are out of line."""

    # The columns of X and of y in the fit, if they were data frames.
    _columns: Names | None = None
    _target_columns: Names | None = None

    def _training_data(self, X: Any, y: Any, **options: Any) -> Any:
        """Return `X` and `y` as checked arrays, and record their columns."""
        self.__dict__.pop("dual_coef_", None)  # a failed refit must not pair old coefficients with new data
        X = as_frame(X)
        _check_rows(X, "X", y=y)
        self._columns, self._target_columns = column_names(X), column_names(y)
        return validate_data(self, X, y, allow_nd=not get_tags(self).input_tags.pairwise, **options)

    def _test_data(self, X: Any) -> Array:
        _check_rows(X, "X")
        X = _in_order(as_frame(X), self._columns, "X")
        return validate_data(self, X, allow_nd=not get_tags(self).input_tags.pairwise, reset=False)

    def _checked_labels(self, X: Any, y: Any, sample_weight: Any = None, suffix: str = "") -> Any:
        """Return the labels for a score, before any circuit runs. Errors add `suffix` to "X" and "y"."""
        check_is_fitted(self)
        check_consistent_length(X, y, sample_weight)
        _check_rows(X, f"X{suffix}", **{f"y{suffix}": y}, sample_weight=sample_weight)
        if sample_weight is not None:
            finite_array(sample_weight, "sample_weight")
        return _in_order(y, self._target_columns, f"y{suffix}")


def _check_rows(X: Any, data_name: str, **columns: Any) -> None:
    """Refuse what scikit-learn's conversion would drop unseen: masks, and indices that are not the data's."""
    for name, values in {data_name: X, **columns}.items():
        require_same_index(row_index(as_frame(X)), data_name, values, name)
        for part in leaves_of(values):
            require_unmasked(part, name)


def _in_order(table: Any, fitted: Names | None, name: str) -> Any:
    """Return a data frame with its columns in the order of the fit, and anything else as it is."""
    must_move = column_order(column_names(table), name, fitted, "the fit had")
    return table[list(fitted)] if fitted and must_move else table
