"""Predictions with `scale="original"`, against the definition of Duan's smearing estimate."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import assert_close

import formulareg as fr

INVERSE_TRANSFORMS = {
    "np.log(y)": np.exp,
    "np.log2(y)": np.exp2,
    "np.log10(y + 3)": lambda x: 10**x - 3,
    "np.log1p(y)": np.expm1,
    "np.sqrt(y)": np.square,
}


@pytest.fixture
def positive_data(data):
    return data.assign(y=np.exp(data.y / 4))


def compute_smearing_estimate(inverse, fit, new_data, weights=None):
    """Return, for each new row, the mean of `inverse(prediction + residual)` over the residuals."""
    return np.average(
        inverse(np.add.outer(fit.predict(new_data).values, fit.resid.values)), 1, weights
    )


@pytest.mark.parametrize("lhs", INVERSE_TRANSFORMS)
def test_original_scale_gives_smeared_mean_and_back_transformed_bounds(
    lhs, positive_data, tmp_path
):
    train, test, inverse = positive_data[:200], positive_data[200:], INVERSE_TRANSFORMS[lhs]
    reference_fit = smf.wls(f"{lhs} ~ x + h", train, weights=train.w).fit()
    expected_mean = compute_smearing_estimate(inverse, reference_fit, test, train.w)
    expected_bounds = inverse(
        reference_fit.get_prediction(test, weights=np.ones(100))
        .conf_int(obs=True)
        .clip(0 if "sqrt" in lhs else None)
    )
    fr.ols(f"{lhs} ~ x + h", train, weights="w").save(tmp_path / "model.json")
    fit = fr.load(tmp_path / "model.json")
    assert_close(
        fit.predict(test, interval="prediction", scale="original"),
        np.c_[expected_mean, expected_bounds],
    )
    assert_close(fit.score(test, scale="original")["mse"], ((test.y - expected_mean) ** 2).mean())


def test_printed_output_names_response_transform(positive_data):
    fit = fr.ols("log(y) ~ x", positive_data)
    for output in (fit.predict(), fit.predict(interval="confidence"), fit.score(positive_data)):
        assert "log(y)" in str(output)
    assert "log(y)" in str(fr.cross_validate({"a": fit}, positive_data))
    assert "log" not in str(fit.predict(scale="original"))


def test_different_response_transforms_are_scored_on_original_scale(positive_data):
    fold_mses = []
    for _, test in positive_data.groupby(positive_data.index % 3):
        reference_fit = smf.ols("np.log(y) ~ x", positive_data.drop(test.index)).fit()
        fold_mses.append(
            ((test.y - compute_smearing_estimate(np.exp, reference_fit, test)) ** 2).mean()
        )
    scores = fr.cross_validate(
        ["y ~ x", "log(y) ~ x"], positive_data, folds=positive_data.index % 3
    )
    assert_close(scores["mse"]["log(y) ~ x"], np.mean(fold_mses))


def test_original_scale_plot_shows_data_and_smeared_mean(positive_data):
    ax = fr.ols("log(y) ~ x", positive_data).plot("fit", scale="original").axes[0]
    assert_close(ax.collections[0].get_offsets(), positive_data[["x", "y"]])
    x, curve = ax.lines[0].get_data()
    assert_close(
        curve,
        compute_smearing_estimate(
            np.exp, smf.ols("np.log(y) ~ x", positive_data).fit(), pd.DataFrame({"x": x})
        ),
    )


def test_original_scale_rejects_unsupported_transform(positive_data):
    with pytest.raises(fr.SettingError, match=r"not I\(1 / y\)"):
        fr.ols("I(1 / y) ~ x", positive_data).predict(scale="original")
