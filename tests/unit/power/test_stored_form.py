"""A stored model predicts what the library's own does, and a damaged one is refused."""

import json
import pickle
from contextlib import suppress

import numpy as np
import pytest
import xgboost
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler, PolynomialFeatures
from sklearn.svm import SVR

from cotenant.common.errors import InputError
from cotenant.power.logs.fitting import fit_table
from cotenant.power.params import TRAINERS, Gate
from cotenant.power.train.features import as_matrix
from cotenant.power.train.model import PowerModel
from tests.support.power_tables import samples_of

SAMPLES = samples_of("clock_aware", workloads=3)
OTHERS = samples_of("clock_aware", seed=1).features
LIBRARIES = {
    "linear": [LinearRegression(positive=True)],
    "sgd": [SGDRegressor(random_state=0)],
    "polynomial": [PolynomialFeatures(2, include_bias=False), LinearRegression()],
    "svr": [SVR(epsilon=0.2)],
    "knn": [KNeighborsRegressor(6)],
    "gradient_boosting": [GradientBoostingRegressor(random_state=0)],
    "xgboost": [xgboost.XGBRegressor(learning_rate=0.1, n_jobs=1)],
}
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(scope="module")
def models():
    return {c.trainer: c.model for c in fit_table(SAMPLES, "min", TRAINERS, Gate()).candidates}


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_loaded_model_predicts_what_the_fitted_one_did(models, trainer):
    loaded = PowerModel.from_bytes(models[trainer].to_bytes())
    assert loaded == models[trainer]
    if trainer in LIBRARIES:
        pipeline = make_pipeline(MaxAbsScaler(), *LIBRARIES[trainer])
        pipeline.fit(as_matrix(SAMPLES.features, OTHERS), SAMPLES.power_w - SAMPLES.power_w.min())
        for columns in (SAMPLES.features, OTHERS):
            expected_w = np.maximum(pipeline.predict(as_matrix(columns, OTHERS)), 0)
            assert loaded.predict(columns) == pytest.approx(expected_w, abs=1e-3)


def test_a_row_without_a_feature_has_no_watts_and_one_beyond_the_ranges_is_marked(models):
    columns = {name: values[:3].copy() for name, values in SAMPLES.features.items()}
    columns["sm"][0], columns["core_mhz"][1] = np.nan, 2000
    for model in models.values():
        assert np.isnan(model.predict(columns)).tolist() == [True, False, False]
        assert model.is_outside(columns).tolist() == [False, True, False]
    with pytest.raises(InputError, match="needs the features mem_mhz, sm, dram"):
        models["linear"].predict({"core_mhz": np.ones(1)})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda _: pickle.dumps({}).decode("latin-1"), "not valid JSON"),
        (lambda _: "[" * 100_000, "not valid JSON"),
        (lambda _: "{}", "format is not"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2"),
        (lambda text: text.replace('"weights":[', '"weights":[1,'), "do not fit"),
        (lambda text: text.replace('"weights":[', '"weights":[NaN,'), "finite number"),
    ],
)
def test_a_damaged_file_is_refused(models, damage, message):
    with pytest.raises(InputError, match=message):
        PowerModel.from_bytes(damage(models["linear"].to_bytes().decode()).encode())


@settings(max_examples=150)
@given(data=st.data())
def test_any_change_to_a_file_is_refused_or_predicts_without_a_crash(models, data):
    document = json.loads(models[data.draw(st.sampled_from(TRAINERS))].to_bytes())
    holder, key = document, data.draw(st.sampled_from(["regressor"] * 3 + ["features", "idle"]))
    while isinstance(inner := holder[key], dict | list) and inner and data.draw(st.integers(0, 6)):
        keys = list(inner) if isinstance(inner, dict) else range(len(inner))
        holder, key = inner, data.draw(st.sampled_from(keys))
    holder[key] = data.draw(
        st.sampled_from([0, 1, -1, 7, 10**30, 1e308, 1e-320, [], [[]], "x", None])
    )
    with suppress(InputError):
        model = PowerModel.from_bytes(json.dumps(document).encode())
        watts = model.predict(OTHERS)
        assert len(watts) == len(model.is_outside(OTHERS))
        assert (np.isnan(watts) | ((watts >= 0) & (watts < np.inf))).all()
        assert model.idle is None or len(model.idle.power_w(OTHERS)) == len(watts)
