"""Invariants that every solver, including a plug-in, must satisfy.

Each result is compared with an equivalent one: a refit, a fit on repeated rows or a loaded copy.
"""

import json
import os
import pickle
import runpy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from support import ROOT, assert_close, make_regression_data, run_cli

import formulareg as fr
from formulareg.solvers import BUILT_IN_SOLVERS

# Explicit hyperparameters, so that the fit does not depend on how rows are assigned to folds.
FIXED_SETTINGS = {
    "ols": {},
    "glm": {"family": "gaussian"},
    "gam": {},
    "mixed": {},
    "ridge": {"alpha": 0.1},
    "lasso": {"alpha": 0.05},
    "stagewise": {"steps": 90},
    "pcr": {"components": 2},
    "pls": {"components": 2},
    "stepwise": {"criterion": "aic"},
    "best_subset": {"criterion": "aic"},
    "lwlr": {"bandwidth": 1.5},
    "lattice": {"smoothness": 0.1, "keypoints": 5},
    "lad": {"quantile": 0.37},
    "huber": {},
    "minimax": {},
    "gd": {},
    "grid": {},
    "plug-in": {},
}
TotalLeastSquares = runpy.run_path(str(ROOT / "examples/own_solver.py"))["TotalLeastSquares"]
parametrize_solvers = pytest.mark.parametrize("name", FIXED_SETTINGS)


def fit_with_solver(solver_name, data, use_fixed_settings=True, **options):
    """Fit a formula that the solver supports, with its `FIXED_SETTINGS` or its defaults."""
    formula = (
        "y ~ x + z"
        if solver_name in ("grid", "minimax")
        else "y ~ x + h + log(z + 9) + offset(firm / 9)"
    )
    if solver_name == "gam":
        formula = formula.replace("~ x", "~ s(x)")
    if solver_name == "mixed":
        formula += " + (1 | g)"
    return fr.fit(
        formula,
        data,
        TotalLeastSquares() if solver_name == "plug-in" else solver_name,
        **(FIXED_SETTINGS[solver_name] if use_fixed_settings or solver_name == "glm" else {}),
        **options,
    )


def test_contract_tests_cover_all_built_in_solvers():
    assert set(BUILT_IN_SOLVERS) < set(FIXED_SETTINGS)


@parametrize_solvers
def test_predictions_on_training_data_equal_fitted_values(name, data):
    data.loc[[3, 8], "x"] = np.nan
    result = fit_with_solver(name, data.set_axis(np.arange(300) // 2), use_fixed_settings=False)
    predicted = result.predict(data)
    assert predicted.isna().tolist() == data.x.isna().tolist()
    assert_close(predicted.dropna(), result.fittedvalues, atol=1e-9)
    assert_close(result.fittedvalues + result.resid, data.dropna().y, atol=1e-9)
    assert_close(result.ssr, (result.resid**2).sum())
    assert_close(result.score(data)["mse"], result.ssr / 298)


@parametrize_solvers
def test_weighted_fit_equals_fit_on_shuffled_repeated_rows(name, data):
    repeated_data = data.loc[data.index.repeat(data.w)].sample(frac=1, random_state=0)
    # For these, as in R's rlm, mgcv and lme4, `weights` are inverse variances, not counts.
    weight_options = {"freq_weights" if name in ("huber", "gam", "mixed") else "weights": "w"}
    assert_close(
        fit_with_solver(name, repeated_data).predict(data),
        fit_with_solver(name, data, **weight_options).predict(data),
        atol=1e-6,
    )


@parametrize_solvers
def test_save_and_pickle_preserve_predictions_and_summary(name, data, tmp_path):
    result = fit_with_solver(name, data, use_fixed_settings=False, weights="w")
    result.save(tmp_path / "model.json")
    options = {"interval": "prediction"} if name in ("ols", "lwlr", "mixed") else {}
    for restored_result in [fr.load(tmp_path / "model.json")] + (
        [] if name == "plug-in" else [pickle.loads(pickle.dumps(result))]
    ):
        assert restored_result.predict(data, **options).equals(result.predict(data, **options))
        assert str(restored_result.summary()) == str(result.summary())
    text = (tmp_path / "model.json").read_text()
    assert json.loads(text)["version"] == 3
    assert name in ("lwlr", "lattice", "gam") or repr(float(data.x[5])) not in text
    with pytest.raises(AttributeError, match="requires the training rows"):
        fr.load(tmp_path / "model.json").resid  # noqa: B018


@pytest.mark.slow
@parametrize_solvers
def test_all_plot_kinds_render(name, data):
    result = fit_with_solver(name, data, use_fixed_settings=False)
    for kind in [None, *(result.charts().keys() - {"boxcox"})]:  # not defined with an offset
        assert any(ax.has_data() for ax in result.plot(kind).axes)
        assert result.plot_text(kind).count("\n") > 1
        plt.close("all")


@parametrize_solvers
def test_cross_validate_matches_refits_and_compare_shows_method(name):
    data = make_regression_data(60)
    result = fit_with_solver(name, data)
    fold_mses = [
        fit_with_solver(name, data.drop(index=held_out.index)).score(held_out)["mse"]
        for _, held_out in data.groupby(data.index % 3)
    ]
    assert_close(
        fr.cross_validate(result, data, folds=np.arange(60) % 3)["mse"], [np.mean(fold_mses)], 1e-6
    )
    assert result.summary().as_csv().count("\n") > 2
    assert result.method in str(fr.compare(result, fit_with_solver("ols", data)))


@pytest.mark.parametrize("family", ["binomial", "poisson", "negative_binomial", "gamma"])
def test_generalized_mixed_model_meets_contract(family, data, tmp_path):
    data["y"] = 1 * (data.y > data.y.median()) if family == "binomial" else data.y.abs() // 1 + 1
    result = fit_with_solver("mixed", data, family=family)
    assert_close(result.predict(data), result.fittedvalues)
    assert_close(result.fittedvalues + result.resid, data.y, atol=1e-9)
    result.save(tmp_path / "model.json")
    for restored_result in fr.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(result)):
        assert restored_result.predict(data).equals(result.predict(data))
        assert str(restored_result.summary()) == str(result.summary())
    fold_deviances = [
        result.update(data=data.drop(index=held_out.index)).score(held_out)["deviance"]
        for _, held_out in data.groupby(data.index % 2)
    ]
    table = fr.cross_validate(result, data, folds=np.arange(len(data)) % 2)
    assert_close(table["deviance"], [np.mean(fold_deviances)], 1e-5)


def test_entry_point_solver_is_resolved_by_name(tmp_path):
    (tmp_path / "own_solver.py").write_text((ROOT / "examples/own_solver.py").read_text())
    (dist_info_directory := tmp_path / "own_solver-1.dist-info").mkdir()
    (dist_info_directory / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: own-solver\nVersion: 1\n"
    )
    (dist_info_directory / "entry_points.txt").write_text(
        "[formulareg.solvers]\ntls = own_solver:TotalLeastSquares\n"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path)])}
    options = ["--solver", "tls", "--error-ratio", "2", "--format", "json"]
    process = run_cli("fit", "Sales ~ TV + Radio", "marketing", *options, env=env)
    assert_close(
        pd.Series(json.loads(process.stdout)["params"]),
        fr.fit("Sales ~ TV + Radio", "marketing", TotalLeastSquares(2)).params,
    )


@pytest.mark.parametrize("error_ratio", [1, 3])
def test_example_solver_equals_total_least_squares_by_svd(error_ratio, data):
    values = data[["x", "z", "y"]].to_numpy() / [1, 1, error_ratio]
    normal = np.linalg.svd(values - values.mean(axis=0)).Vh[-1]
    slopes = -error_ratio * normal[:2] / normal[2]
    assert_close(
        fr.fit("y ~ x + z", data, TotalLeastSquares(error_ratio)).params,
        [data.y.mean() - data[["x", "z"]].mean() @ slopes, *slopes],
    )


@pytest.mark.parametrize(
    ("name", "setting"), [("ridge", "alpha"), ("lasso", "alpha"), ("stagewise", "steps")]
)
def test_min_and_1se_settings_match_cv_curve(name, setting, data):
    result = fit_with_solver(name, data, use_fixed_settings=False)
    cv_curve = result.cv
    best_row = cv_curve.loc[cv_curve.mse.idxmin()]
    values_within_1se = cv_curve.index[cv_curve.mse <= best_row.mse + best_row.se]
    assert getattr(result, f"{setting}_min") == best_row.name
    assert getattr(result, f"{setting}_1se") == (
        values_within_1se.min() if setting == "steps" else values_within_1se.max()
    )
