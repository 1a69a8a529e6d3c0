"""The estimators never drop an index or a mask that changes what the data means."""

import numpy as np
import pandas as pd
import pytest

from pennylane_qntk.kernels import NoisyKernelClassifier, NoisyKernelRidge

X = pd.DataFrame(np.random.default_rng(0).normal(size=(4, 2)), index=[3, 1, 2, 0])
Y = pd.Series([1, -1, 1, -1], index=X.index)

each_estimator = pytest.mark.parametrize("kind", [NoisyKernelRidge, NoisyKernelClassifier])


def linear(left, right):
    return left @ right.T


@each_estimator
def test_labels_with_another_index_are_refused(kind):
    model, shuffled = kind(linear), Y.sort_index()
    model.fit(X, shuffled.loc[X.index])
    expected = np.linalg.solve(X.to_numpy() @ X.to_numpy().T + np.eye(4), Y.to_numpy())
    np.testing.assert_allclose(model.dual_coef_, expected)
    for method in (model.score, model.report, model.fit):
        with pytest.raises(ValueError, match="different indices"):
            method(X, shuffled)


@each_estimator
def test_masked_entries_are_refused(kind):
    model, masked = kind(linear).fit(X, Y), np.ma.masked_less(X.to_numpy(), 0)
    for data in (masked, list(masked)):
        with pytest.raises(ValueError, match="X has masked"):
            model.predict(data)
        with pytest.raises(ValueError, match="X has masked"):
            kind(linear).fit(data, Y)
    with pytest.raises(ValueError, match="y has masked"):
        model.fit(X, np.ma.masked_less(Y.to_numpy(), 0))
