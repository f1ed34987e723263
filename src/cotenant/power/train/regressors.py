"""Fitted regression functions stored as plain numbers, so that loading one runs no code.

Each one's `predict` takes rows of features that were divided by their largest absolute value in
training, and returns watts. Its `takes` tells whether its numbers fit rows of a given width.
"""

from itertools import combinations_with_replacement
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cotenant.power.train.features import Floats, Role

MAX_STORED_ROWS = 20_000
_MAX_TREES = 200
_MAX_DEPTH = 8
_ROWS_AT_ONCE = 512
_Rows = Annotated[list[list[float]], Field(max_length=MAX_STORED_ROWS)]
Shape = Literal["logarithmic", "exponential", "logistic"]


class Stored(BaseModel):
    """The base of every part of a model file: immutable, finite and without unknown keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


def _weighted(terms: Floats, weights: list[float]) -> Floats:
    return np.asarray(terms @ np.array(weights), np.float64)


class Linear(Stored):
    """A weighted sum of the features."""

    form: Literal["linear"] = "linear"
    intercept: float
    weights: list[float]

    def takes(self, width: int) -> bool:
        return len(self.weights) == width

    def predict(self, rows: Floats) -> Floats:
        return _weighted(rows, self.weights) + self.intercept


def quadratic_terms(rows: Floats) -> Floats:
    """Return the features followed by the product of every pair of them, squares included."""
    pairs = combinations_with_replacement(rows.T, 2)
    return np.column_stack([rows, *(one * other for one, other in pairs)])


class Quadratic(Stored):
    """A polynomial of degree two in the features."""

    form: Literal["quadratic"] = "quadratic"
    intercept: float
    weights: list[float]

    def takes(self, width: int) -> bool:
        return len(self.weights) == width * (width + 3) // 2

    def predict(self, rows: Floats) -> Floats:
        return _weighted(quadratic_terms(rows), self.weights) + self.intercept


def clocked_terms(rows: Floats, roles: list[Role]) -> Floats:
    """Return a term for each clock, and for each use times the clock that drives it.

    The core clock is squared, since the voltage rises with it.
    """
    core, memory = (
        rows[:, roles.index(clock)] if clock in roles else np.ones(len(rows))
        for clock in ("core_clock", "memory_clock")
    )
    terms = {
        "core_clock": lambda column: column**2,
        "memory_clock": lambda column: column,
        "core_use": lambda column: column * core**2,
        "memory_use": lambda column: column * memory,
    }
    return np.column_stack([terms[role](rows[:, index]) for index, role in enumerate(roles)])


class ClockAware(Stored):
    """A weighted sum of the clocks, and of each use times its clock (see `clocked_terms`)."""

    form: Literal["clock_aware"] = "clock_aware"
    intercept: float
    weights: list[float]
    roles: list[Role]

    def takes(self, width: int) -> bool:
        return len(self.weights) == len(self.roles) == width

    def predict(self, rows: Floats) -> Floats:
        return _weighted(clocked_terms(rows, self.roles), self.weights) + self.intercept


def curve(shape: Shape, x: Floats, rate: float, middle: float) -> Floats:
    """Evaluate a logarithmic, exponential or logistic curve. Only the logistic uses `middle`."""
    if shape == "logarithmic":
        return np.log1p(rate * x)
    if shape == "exponential":
        return np.exp(rate * x)
    # The logistic function, in a form that cannot overflow.
    return np.asarray((1 + np.tanh(rate * (x - middle) / 2)) / 2, np.float64)


class Curve(Stored):
    """A logarithmic, exponential or logistic function of one feature."""

    form: Literal["curve"] = "curve"
    shape: Shape
    feature: int = Field(ge=0)
    height: float
    rate: float
    middle: float
    intercept: float

    def takes(self, width: int) -> bool:
        return self.feature < width

    def predict(self, rows: Floats) -> Floats:
        rise = curve(self.shape, rows[:, self.feature], self.rate, self.middle)
        return self.height * rise + self.intercept


class Neighbours(Stored):
    """A k-nearest-neighbours regression, which stores its training rows."""

    form: Literal["neighbours"] = "neighbours"
    count: int = Field(ge=1, le=100)
    rows: _Rows
    power_w: list[float]

    def takes(self, width: int) -> bool:
        is_even = all(len(row) == width for row in self.rows)
        return is_even and self.count <= len(self.rows) == len(self.power_w)

    def predict(self, rows: Floats) -> Floats:
        # scikit-learn is slow to import, and DAG parsing and light commands load this module.
        from sklearn.neighbors import KNeighborsRegressor

        nearest = KNeighborsRegressor(self.count).fit(np.array(self.rows), self.power_w)
        return np.asarray(nearest.predict(rows), np.float64)


class Kernels(Stored):
    """A support vector regression: a weighted sum of Gaussian kernels around the stored rows."""

    form: Literal["kernels"] = "kernels"
    intercept: float
    gamma: float = Field(gt=0)
    rows: _Rows
    weights: list[float]

    def takes(self, width: int) -> bool:
        return all(len(row) == width for row in self.rows) and len(self.rows) == len(self.weights)

    def predict(self, rows: Floats) -> Floats:
        # SciPy is slow to import, and DAG parsing and light commands load this module.
        from scipy.spatial.distance import cdist

        centres, weights = np.reshape(self.rows, (-1, rows.shape[1])), np.array(self.weights)
        parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        sums = [
            np.exp(-self.gamma * cdist(part, centres, "sqeuclidean")) @ weights for part in parts
        ]
        return np.asarray(np.concatenate(sums) + self.intercept, np.float64)


class Tree(Stored):
    """A decision tree, as lists with an entry for each node.

    A row goes left if its feature is at most the node's `value`. A leaf points at itself.
    """

    feature: list[int] = Field(min_length=1, max_length=2 ** (_MAX_DEPTH + 1))
    left: list[int]
    right: list[int]
    # In a leaf, the watts that it adds.
    value: list[float]

    def takes(self, width: int) -> bool:
        nodes = len(self.feature)
        return (
            nodes == len(self.left) == len(self.right) == len(self.value)
            and all(0 <= index < width for index in self.feature)
            and all(0 <= index < nodes for index in (*self.left, *self.right))
        )

    def predict(self, rows: Floats) -> Floats:
        feature, left, right, value = map(
            np.array, (self.feature, self.left, self.right, self.value)
        )
        row_indexes, node = np.arange(len(rows)), np.zeros(len(rows), np.int64)
        for _ in range(_MAX_DEPTH):
            if (left[node] == node).all():
                break
            node = np.where(
                rows[row_indexes, feature[node]] <= value[node], left[node], right[node]
            )
        return np.asarray(value[node], np.float64)


class Trees(Stored):
    """A gradient-boosted ensemble, which adds up the watts of its trees."""

    form: Literal["trees"] = "trees"
    intercept: float
    trees: list[Tree] = Field(min_length=1, max_length=_MAX_TREES)

    def takes(self, width: int) -> bool:
        return all(tree.takes(width) for tree in self.trees)

    def predict(self, rows: Floats) -> Floats:
        # scikit-learn and XGBoost both compare features in single precision.
        rounded = rows.astype(np.float32).astype(np.float64)
        return sum(
            (tree.predict(rounded) for tree in self.trees), np.full(len(rows), self.intercept)
        )


Regressor = Annotated[
    Linear | Quadratic | ClockAware | Curve | Neighbours | Kernels | Trees,
    Field(discriminator="form"),
]
