"""The functions that fit a model: Kepler's ten trainers with its settings, and a clock-aware one.

Each takes scaled rows of features, their watts and the features' roles, and returns a regressor of
plain numbers. It raises ValueError if the data do not suit it.
"""

import json
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.svm import SVR

from cotenant.power.params import Trainer
from cotenant.power.train import regressors
from cotenant.power.train.features import Floats, Role, subsample_rows
from cotenant.power.train.regressors import Regressor, Shape, Tree, Trees

_NEIGHBOURS = 6
# SVR's time grows with the square of its rows.
_MAX_SVR_ROWS = 3000
# With many features, the polynomial and gradient boosting are slow too.
_MAX_SLOW_ROWS = 10_000
# The starting points of each curve's rate, and its bounds.
_RATES: dict[Shape, tuple[tuple[float, ...], tuple[float, float]]] = {
    "logarithmic": ((1, 10, 100), (1e-3, 1e5)),
    "exponential": ((-3, 0.3, 3), (-30, 30)),
    "logistic": ((4, 16), (0.1, 200)),
}


def _linear(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    return regressors.Linear(**_weights(LinearRegression(positive=True).fit(rows, power_w)))


def _sgd(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    fitted = SGDRegressor(max_iter=1000, random_state=0).fit(rows, power_w)
    return regressors.Linear(**_weights(fitted))


def _polynomial(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    kept = subsample_rows(len(rows), _MAX_SLOW_ROWS)
    fitted = LinearRegression().fit(regressors.quadratic_terms(rows[kept]), power_w[kept])
    return regressors.Quadratic(**_weights(fitted))


def _clock_aware(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    if not {"core_clock", "memory_clock"} & set(roles):
        raise ValueError("it needs a clock among the features")
    fitted = LinearRegression(positive=True).fit(regressors.clocked_terms(rows, roles), power_w)
    return regressors.ClockAware(roles=roles, **_weights(fitted))


def _weights(fitted: Any) -> dict[str, Any]:
    """Return a fitted scikit-learn linear model's intercept and weights as plain numbers."""
    return {"intercept": np.ravel(fitted.intercept_)[0], "weights": fitted.coef_.tolist()}


def _curve(shape: Shape, rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    """Fit a curve of one feature.

    Only the rate and the middle are searched for. Height and intercept follow by least squares.
    """
    feature = _main_feature(rows, power_w, roles)
    x = rows[:, feature]
    if shape == "logarithmic" and x.min() < 0:
        raise ValueError("its main feature has values below 0")

    def line(form: Floats) -> tuple[Floats, Floats]:
        terms = np.column_stack([regressors.curve(shape, x, *form), np.ones(len(x))])
        weights = np.linalg.lstsq(terms, power_w)[0].astype(np.float64)
        return weights, terms @ weights - power_w

    rates, (least, most) = _RATES[shape]
    starts = map(np.array, product(rates, (0.25, 0.5, 0.75) if shape == "logistic" else (0.0,)))
    start = min(starts, key=lambda form: float(np.square(line(form)[1]).sum()))
    bounds = ([least, -1], [most, 2])
    form = least_squares(lambda guess: line(guess)[1], start, bounds=bounds, max_nfev=50).x
    height, intercept = line(form)[0]
    return regressors.Curve(
        shape=shape,
        feature=feature,
        height=height,
        rate=form[0],
        middle=form[1],
        intercept=intercept,
    )


def _main_feature(rows: Floats, power_w: Floats, roles: list[Role]) -> int:
    """Return the index of the use that correlates most strongly with the power."""
    varying = [
        index for index, role in enumerate(roles) if role.endswith("use") and np.ptp(rows[:, index])
    ]
    if not varying:
        raise ValueError("it needs a feature that varies and is no clock")
    return max(
        varying, key=lambda index: abs(np.cov(rows[:, index], power_w)[0, 1]) / rows[:, index].std()
    )


def _knn(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    if len(rows) < _NEIGHBOURS:
        raise ValueError(f"it needs {_NEIGHBOURS} rows to train on, and has {len(rows)}")
    kept = subsample_rows(len(rows), regressors.MAX_STORED_ROWS)
    return regressors.Neighbours(
        count=_NEIGHBOURS, rows=rows[kept].tolist(), power_w=power_w[kept].tolist()
    )


def _svr(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    kept = subsample_rows(len(rows), _MAX_SVR_ROWS)
    # This is scikit-learn's default gamma, which a fitted model does not expose.
    gamma = 1 / (rows.shape[1] * rows.var()) if rows.var() else 1
    # Each kept row is weighted to stand for the rows that were dropped.
    cost = len(rows) / len(kept)
    fitted = SVR(C=cost, epsilon=0.2, gamma=gamma).fit(rows[kept], power_w[kept])
    return regressors.Kernels(
        intercept=fitted.intercept_[0],
        gamma=gamma,
        rows=fitted.support_vectors_.tolist(),
        weights=fitted.dual_coef_[0].tolist(),
    )


def _gradient_boosting(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    rate = 0.1
    settings = {"n_estimators": 100, "max_depth": 3, "learning_rate": rate, "random_state": 0}
    kept = subsample_rows(len(rows), _MAX_SLOW_ROWS)
    fitted = GradientBoostingRegressor(**settings).fit(rows[kept], power_w[kept])
    trees = [
        _tree(
            tree.feature,
            tree.children_left,
            tree.children_right,
            tree.threshold,
            rate * tree.value[:, 0, 0],
        )
        for tree in (estimator.tree_ for estimator in fitted.estimators_[:, 0])
    ]
    return Trees(intercept=np.ravel(fitted.init_.constant_)[0], trees=trees)


def _xgboost(rows: Floats, power_w: Floats, roles: list[Role]) -> Regressor:
    # XGBoost is slow to import, and `power fit` need not wait for it unless it is a trainer.
    import xgboost

    start = float(np.float32(power_w.mean()))
    settings = {"eta": 0.1, "base_score": start, "nthread": 1, "verbosity": 0}
    fitted = xgboost.train(settings, xgboost.DMatrix(rows, power_w, nthread=1), 100)
    trees = []
    for tree in json.loads(fitted.save_raw("json"))["learner"]["gradient_booster"]["model"][
        "trees"
    ]:
        values = np.array(tree["split_conditions"], np.float32)
        # XGBoost goes left only below its threshold.
        at_most = np.nextafter(values, np.float32(-np.inf))
        trees.append(
            _tree(
                tree["split_indices"],
                tree["left_children"],
                tree["right_children"],
                at_most,
                values,
            )
        )
    return Trees(intercept=start, trees=trees)


def _tree(feature: Any, left: Any, right: Any, at_most: Any, leaf_w: Any) -> Tree:
    """Convert a library's tree, whose leaves have negative children, into the stored form."""
    is_leaf, itself = np.array(left) < 0, np.arange(len(left))
    return Tree(
        feature=np.where(is_leaf, 0, feature).tolist(),
        left=np.where(is_leaf, itself, left).tolist(),
        right=np.where(is_leaf, itself, right).tolist(),
        value=np.where(is_leaf, leaf_w, at_most).tolist(),
    )


FIT: dict[Trainer, Callable[[Floats, Floats, list[Role]], Regressor]] = {
    "linear": _linear,
    "sgd": _sgd,
    "clock_aware": _clock_aware,
    "logarithmic": partial(_curve, "logarithmic"),
    "exponential": partial(_curve, "exponential"),
    "logistic": partial(_curve, "logistic"),
    "polynomial": _polynomial,
    "svr": _svr,
    "knn": _knn,
    "gradient_boosting": _gradient_boosting,
    "xgboost": _xgboost,
}
