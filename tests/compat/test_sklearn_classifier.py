"""`FormulaClassifier` with many classes and with separation, against scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier
from sklearn.utils import get_tags
from sklearn.utils.estimator_checks import parametrize_with_checks
from statsmodels.miscmodels.ordinal_model import OrderedModel

import formulareg as fr
from formulareg.sklearn import FormulaClassifier

IRIS_X, IRIS_Y = datasets.load_iris(return_X_y=True)
SPECIES = np.array(["setosa", "versicolor", "virginica"])


def fit_reference(x, y, weights=None):
    return LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12).fit(x, y, weights)


@parametrize_with_checks([FormulaClassifier()])
def test_defaults_pass_sklearn_estimator_checks(estimator, check):
    assert get_tags(estimator).classifier_tags.multi_class
    check(estimator)


@pytest.mark.parametrize(
    ("load", "columns"),
    [
        (datasets.load_iris, [1]),
        (datasets.load_wine, [0, 1, 2]),
        (datasets.load_digits, [20, 27, 35]),
        (datasets.load_breast_cancer, [0, 1]),
    ],
)
def test_outputs_match_unpenalized_logistic_regression(load, columns):
    x, y = load(return_X_y=True)
    x, labels = x[:, columns], np.char.add("class ", (9 - y).astype(str))
    weights = np.random.default_rng(0).uniform(-0.2, 2, len(y)).clip(0)
    model, expected = FormulaClassifier().fit(x, labels, weights), fit_reference(x, labels, weights)
    for method in ("predict_proba", "decision_function"):
        actual_values, expected_values = getattr(model, method)(x), getattr(expected, method)(x)
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-5, strict=True)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5, strict=True)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-5, strict=True)
    assert list(model.predict(x)) == list(expected.predict(x))


def test_separated_class_leaves_the_binomial_model_of_the_others():
    probabilities = FormulaClassifier().fit(IRIS_X, IRIS_Y).predict_proba(IRIS_X)
    expected = fit_reference(IRIS_X[50:], IRIS_Y[50:]).predict_proba(IRIS_X[50:])
    np.testing.assert_allclose(probabilities[:50, 0], 1, atol=1e-6)
    np.testing.assert_allclose(probabilities[50:, 1:], expected, atol=1e-5)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_quasi_separation_of_two_classes_keeps_the_fit_of_the_other_rows(link):
    x = np.column_stack([IRIS_X[:, 0], IRIS_Y == 0])
    y = IRIS_Y == 2
    model = FormulaClassifier(link=link).fit(x, y)
    expected = FormulaClassifier(link=link).fit(x[50:, :1], y[50:])
    for method in ("predict_proba", "decision_function"):
        expected_values = getattr(expected, method)(x[50:, :1])
        np.testing.assert_allclose(getattr(model, method)(x[50:]), expected_values, atol=1e-5)
    np.testing.assert_allclose(x @ model.coef_[0] + model.intercept_, model.decision_function(x))


@pytest.mark.parametrize("class_count", [2, 4])
def test_separable_digits_with_constant_pixels_have_finite_probabilities(class_count):
    x, y = datasets.load_digits(n_class=class_count, return_X_y=True)
    model = FormulaClassifier().fit(x[:150], y[:150])
    np.testing.assert_allclose(model.predict_proba(x + 0.01).sum(axis=1), 1)
    assert model.score(x[:150], y[:150]) == 1


@pytest.mark.parametrize("family", ["multinomial", "ordinal"])
@pytest.mark.parametrize("absent_class", [0, 1, 2])
def test_class_with_zero_weights_has_probability_zero(family, absent_class):
    x, is_kept = IRIS_X[:, [1]], absent_class != IRIS_Y
    model = FormulaClassifier(family=family).fit(x, IRIS_Y, 1.0 * is_kept)
    probabilities = fit_reference(x[is_kept], IRIS_Y[is_kept]).predict_proba(x)
    expected = np.insert(probabilities, absent_class, 0, axis=1)
    np.testing.assert_allclose(model.predict_proba(x), expected, atol=1e-6)
    np.testing.assert_allclose(special.softmax(model.decision_function(x), 1), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Number of classes in training fold")
def test_fold_without_a_class_gives_it_probability_zero():
    x, options = IRIS_X[:, [1]], {"cv": KFold(3), "method": "predict_proba"}
    expected = cross_val_predict(fit_reference(x, IRIS_Y), x, IRIS_Y, **options)
    actual = cross_val_predict(FormulaClassifier(), x, SPECIES[IRIS_Y], **options)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_ordinal_classes_follow_the_order_of_a_categorical():
    x, levels = IRIS_X[:, :2], ["low", "medium", "high"]
    y = pd.Series(pd.Categorical.from_codes(IRIS_Y, levels, ordered=True))
    model = FormulaClassifier(family="ordinal").fit(x, y)
    expected = OrderedModel(IRIS_Y, x, distr="logit").fit(method="newton", disp=0)
    assert list(model.classes_) == ["high", "low", "medium"]
    np.testing.assert_allclose(model.predict_proba(x), expected.predict(x)[:, [2, 0, 1]], atol=1e-5)
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y.astype(str)})
    factor_model = FormulaClassifier(f"factor(y, levels={levels}) ~ a + b", family="ordinal")
    np.testing.assert_allclose(factor_model.fit(frame).predict_proba(frame), model.predict_proba(x))
    with pytest.raises(fr.DataError, match="needs an order"):
        model.fit(x, y.astype(str))


@pytest.mark.parametrize("settings", [{"solver": "ridge", "alpha": 0.1}, {"family": "binomial"}])
def test_binary_model_of_many_classes_raises_and_offers_one_vs_rest(settings):
    model = FormulaClassifier(**settings)
    with pytest.raises(fr.DataError, match=r"y has 3 classes.*OneVsRestClassifier"):
        model.fit(IRIS_X, IRIS_Y)
    assert OneVsRestClassifier(model).fit(IRIS_X, IRIS_Y).score(IRIS_X, IRIS_Y) > 0.7
