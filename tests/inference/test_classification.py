"""Confusion matrices, ROC curves and held-out scores, against scikit-learn and statsmodels."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from sklearn import metrics
from support import assert_close, make_glm_data, write_parquet_parts

import formulareg as fr


@pytest.fixture
def binomial_split():
    return fr.split(make_glm_data("binomial"), 0.4)


@pytest.mark.parametrize("threshold", [0.5, 0.3])
def test_confusion_matrix_matches_statsmodels_and_sklearn(binomial_split, threshold, tmp_path):
    train, test = binomial_split
    fit = fr.glm("y ~ x + h", train, family="binomial")
    reference_fit = smf.logit("y ~ x + h", train).fit(disp=0)
    assert_close(fit.confusion(threshold=threshold), reference_fit.pred_table(threshold))
    predicted_classes = reference_fit.predict(test) > threshold
    for source in (test, write_parquet_parts(test, tmp_path)):
        table = fit.confusion(source, threshold=threshold)
        assert_close(table, metrics.confusion_matrix(test.y, predicted_classes))
    assert_close(table.attrs["accuracy"], metrics.accuracy_score(test.y, predicted_classes))
    assert_close(table.attrs["sensitivity"], metrics.recall_score(test.y, predicted_classes))
    assert_close(
        table.attrs["specificity"], metrics.recall_score(test.y, predicted_classes, pos_label=0)
    )
    assert_close(table.attrs["precision"], metrics.precision_score(test.y, predicted_classes))


def test_confusion_matrix_with_freq_weights_matches_repeated_rows(binomial_split):
    train = binomial_split[0].assign(answer=lambda rows: np.where(rows.y, "yes", "no"))
    repeated_data = train.loc[train.index.repeat(train.w.astype(int))]
    expected = smf.logit("y ~ x", repeated_data).fit(disp=0).pred_table()
    table = fr.glm("answer ~ x", train, family="binomial", freq_weights="w").confusion()
    assert_close(table, expected)
    assert list(table.index) == list(table.columns) == ["no", "yes"]
    assert_close(
        fr.glm("cbind(w * y, w - w * y) ~ x", train, family="binomial").confusion(), expected
    )


def test_confusion_matrix_is_available_only_for_binomial_fits(binomial_split):
    train, test = binomial_split
    for options in ({"solver": "lasso", "alpha": 0.01}, {"solver": "glm", "by": "h"}):
        fit = fr.fit("y ~ x + z", train, family="binomial", **options)
        assert_close(fit.confusion(test), metrics.confusion_matrix(test.y, fit.predict(test) > 0.5))
        assert_close(fit.confusion(), metrics.confusion_matrix(train.y, fit.predict(train) > 0.5))
    with pytest.raises(fr.NotAvailableError, match="binomial"):
        fr.ols("y ~ x", train).confusion()


def test_held_out_roc_curve_reports_sklearn_auc(binomial_split):
    train, test = binomial_split
    fit = fr.glm("y ~ x + z", train, family="binomial")
    probabilities = smf.logit("y ~ x + z", train).fit(disp=0).predict(test)
    ax = fit.plot("roc", new=test).axes[0]
    assert ax.get_legend().texts[0].get_text() == (
        f"AUC = {metrics.roc_auc_score(test.y, probabilities):.3f}"
    )
    assert "new data" in ax.get_title()
    assert "new data" in fit.plot_text("calibration", new=test)
    with pytest.raises(fr.DataError, match="both outcomes"):
        fit.plot("roc", new=test[test.y == 1])


def test_observed_plot_shows_back_transformed_held_out_predictions():
    train, test = fr.split(make_glm_data("gamma"))
    reference_fit = smf.ols("np.log(y) ~ x", train).fit()
    chart = fr.ols("log(y) ~ x", train).charts()["observed"](new=test, scale="original")
    assert_close(
        chart.layers[0].x, np.exp(reference_fit.predict(test)) * np.exp(reference_fit.resid).mean()
    )
    assert_close(chart.layers[0].y, test.y)


def test_score_reports_excluded_rows(data):
    fit = fr.ols("y ~ x", data)
    assert "Notes" not in repr(fit.score(data))
    assert "Computed on 290 of 300 rows" in repr(
        fit.score(data.assign(x=data.x.where(data.index >= 10)))
    )
    lagged_fit = fr.ols("y ~ lag(y, 12)", data.assign(t=data.index), time="t")
    assert "Computed on 18 of 30 rows" in repr(lagged_fit.score(data.assign(t=data.index)[-30:]))


def test_failure_on_common_rows_names_column_with_missing_values(data):
    incomplete_data = data.assign(z=data.z.where(data.g == data.g[0]))
    with pytest.raises(fr.FormulaError, match=r"(?s)complete for every model.*missing values in z"):
        fr.cross_validate(["y ~ g", "y ~ z"], incomplete_data)
