"""Parts of scikit-learn's estimator API that its estimator checks do not cover.

Expected values follow from scikit-learn's documented conventions and from NumPy least squares.
"""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import lfilter
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import assert_close

import formulareg as fr
from formulareg.sklearn import FormulaClassifier, FormulaRegressor, FormulaTransformer


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_decision_function_is_positive_for_second_class(data, link):
    model = FormulaClassifier("~ x", link=link).fit(data, data.y > data.y.median())
    grid = {"x": np.linspace(data.x.min(), data.x.max(), 200)}
    new_data = pl.DataFrame(grid)
    is_positive = model.decision_function(new_data) > 0
    assert (is_positive == (model.predict_proba(new_data)[:, 1] > 0.5)).all()


def test_feature_names_propagate_through_pipeline(data):
    pipeline = make_pipeline(StandardScaler(), FormulaTransformer("~ x0 * x1"))
    pipeline.fit(data[["x", "z"]])
    assert pipeline.get_feature_names_out().tolist() == ["x", "z", "x:z"]
    with pytest.raises(ValueError, match="not equal to feature_names_in_"):
        FormulaTransformer().fit(data[["x", "z"]]).get_feature_names_out(["a", "b"])


def test_predict_on_frame_after_fit_on_array_warns(data):
    x = data[["x", "z"]]
    model = FormulaRegressor().fit(x.to_numpy(), data.y, sample_weight=2.0)
    design = np.c_[np.ones(len(x)), x]
    with pytest.warns(UserWarning, match="fitted without feature names"):
        assert_close(model.predict(x), design @ np.linalg.lstsq(design, data.y)[0])


def test_polars_categorical_and_enum_use_standard_reference_level():
    for dtype, expected in ((pl.Categorical, "g[T.b]"), (pl.Enum(["b", "a"]), "g[T.a]")):
        frame = pl.DataFrame({"g": list("baba")}, {"g": dtype})
        assert FormulaRegressor("~ g").fit(frame, [1, 2, 3, 5]).result_.params.index[1] == expected


@pytest.fixture
def weeks():
    """Return a weekly series, with its adstock from a linear filter."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"week": np.arange(60), "tv": rng.random(60)})
    adstock = lfilter([1], [1, -0.6], frame.tv)
    return frame, adstock[:, None], adstock + rng.normal(0, 0.5, 60)


@pytest.mark.parametrize(
    "model",
    [
        FormulaRegressor("~ adstock(tv, 0.6)", time="week"),
        make_pipeline(FormulaTransformer("~ adstock(tv, 0.6)", time="index"), LinearRegression()),
    ],
    ids=["regressor", "transformer"],
)
def test_adstock_continues_into_later_folds(weeks, model):
    frame, adstock, y = weeks
    expected = cross_val_score(LinearRegression(), adstock, y, cv=TimeSeriesSplit(3))
    assert_close(cross_val_score(model, frame, y, cv=TimeSeriesSplit(3)), expected)


def test_classifier_keeps_panel_units_apart(weeks):
    frame, _, y = weeks
    frame = frame.assign(store=frame.week // 30, week=frame.week % 30)
    adstock = lfilter([1], [1, -0.6], frame.tv.to_numpy().reshape(2, 30)).reshape(-1, 1)
    model = clone(FormulaClassifier("~ adstock(tv, 0.6)", time="week", panel="store"))
    expected = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12).fit(
        adstock, y > 1.3
    )
    assert_close(
        model.fit(frame, y > 1.3).predict_proba(frame), expected.predict_proba(adstock), rtol=1e-6
    )


def test_lag_outside_the_new_rows_is_nan_with_a_warning(weeks):
    frame, _, y = weeks
    model = FormulaRegressor("~ lag(tv)", time="week").fit(frame[:40], y[:40])
    expected = LinearRegression().fit(frame[["tv"]][:39], y[1:40]).predict(frame[["tv"]][40:-1])
    with pytest.warns(fr.FormulaRegWarning, match="X lacks the row that a lag"):
        assert_close(model.predict(frame[40:]), np.r_[np.nan, expected])


@pytest.mark.parametrize("time", ["week", "index"])
def test_differenced_response_is_compared_with_y(weeks, time):
    frame, _, y = weeks
    frame = frame.assign(sales=y)
    changes = frame.sales.diff()
    model = FormulaRegressor("diff(sales) ~ tv", time=time).fit(frame, changes)
    expected = LinearRegression().fit(frame[["tv"]][1:], changes[1:]).predict(frame[["tv"]])
    assert_close(model.predict(frame), expected)
