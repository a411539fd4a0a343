"""The LAD, minimax, gradient descent and grid solvers, and the coding invariance of lwlr.

The reference is statsmodels, SciPy's optimizers, least squares or a closed form.
"""

import pickle
from unittest.mock import patch

import numpy as np
import pytest
import statsmodels.formula.api as smf
from hypothesis import settings
from invariance import assert_invariant_to_coding, given_seed_and_contrast
from scipy.optimize import LinearConstraint, linprog, minimize
from support import assert_close, make_regression_data

import formulareg as fr


def compute_quantile_loss(residuals, quantile, weights=1.0):
    """Return the weighted sum of the pinball loss of `residuals` at `quantile`."""
    return np.sum(weights * residuals * (quantile - (residuals < 0)))


@pytest.mark.parametrize("quantile", [0.5, 0.1, 0.97])
@pytest.mark.parametrize("row_count", [101, 6000])
def test_lad_matches_statsmodels_quantreg(row_count, quantile):
    data = make_regression_data(row_count)
    actual = fr.fit("y ~ x + z", data, "lad", quantile=quantile)
    expected = smf.quantreg("y ~ x + z", data).fit(quantile, p_tol=1e-9, max_iter=5000)
    assert_close(actual.params, expected.params, atol=2e-3)
    assert (
        compute_quantile_loss(actual.resid, quantile)
        <= compute_quantile_loss(expected.resid, quantile) + 1e-9
    )


def test_lad_with_ties_and_weights_matches_full_linear_program():
    data = make_regression_data(4000).round({"y": 0, "x": 0})
    y, x = fr.design_matrices("y ~ x + g", data)
    optimum = linprog(-y, A_eq=x.T, b_eq=np.zeros(5), bounds=np.outer(data.w, [-0.5, 0.5]))
    assert_close(
        compute_quantile_loss(fr.fit("y ~ x + g", data, "lad", weights="w").resid, 0.5, data.w),
        -optimum.fun,
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("rhs", ["x + z", "x + g", "g * x + h"])
def test_interior_point_matches_simplex(monkeypatch, rhs, seed):
    data = make_regression_data(300, level_count=10, seed=seed).round(
        {"y": seed % 3, "x": seed % 2}
    )

    def fit_lad_and_minimax():
        lad_fit = fr.fit(f"y ~ {rhs}", data, "lad", quantile=[0.5, 0.9][seed // 3])
        return lad_fit.params, fr.fit(f"y ~ {rhs}", data, "minimax").params

    with monkeypatch.context() as patch_context:
        patch_context.delattr("formulareg.solvers.robust.whitening._solve_simplex")
        interior_point_params = fit_lad_and_minimax()
    monkeypatch.setattr("formulareg.estimation.optimize.interior_point._MAX_STEPS", 0)
    assert_close(interior_point_params, fit_lad_and_minimax(), atol=1e-8)


def test_lad_fits_neighboring_quantiles_only_for_standard_errors(data):
    with patch.object(
        fr.LAD, "solve_correction", autospec=True, side_effect=fr.LAD.solve_correction
    ) as spy:
        fit = fr.fit("y ~ x + z", data, "lad")
        fit.predict(data)
        assert spy.call_count == 1
        assert_close(pickle.loads(pickle.dumps(fit)).bse, fit.bse)
        assert spy.call_count == 3


def test_simplex_reaches_optimum_with_minimum_chunk_size(monkeypatch):
    monkeypatch.setattr("formulareg.estimation.optimize.interior_point._MAX_STEPS", 0)
    monkeypatch.setattr("formulareg.solvers.robust.whitening._ELEMENTS_PER_CHUNK", 0)
    monkeypatch.setattr("formulareg.solvers.robust.whitening._MIN_CHUNK_ITERATIONS", 2)
    data = make_regression_data(400, level_count=12).round({"y": 0, "x": 0})
    y, x = fr.design_matrices("y ~ x + g", data)
    optimum = linprog(-y, A_eq=x.T, b_eq=np.zeros(13), bounds=(-0.5, 0.5))
    assert_close(compute_quantile_loss(fr.fit("y ~ x + g", data, "lad").resid, 0.5), -optimum.fun)
    constraint_matrix = np.c_[np.vstack([x, -x]), -np.ones(800)]
    optimum = linprog(np.eye(14)[-1], constraint_matrix, np.r_[y, -y], bounds=(None, None))
    assert_close(fr.fit("y ~ x + g", data, "minimax").resid.abs().max(), optimum.fun)


def test_tied_optima_are_resolved_by_minimum_squared_error():
    # Each level has an interval of medians. Its mean is below it (a), inside it (b) or above (c).
    data = {"y": [-20, 1, 3, 4, 0, 1, 5, 6, 0, 1, 2, 30], "g": np.repeat(list("abc"), 4)}
    assert_close(fr.fit("y ~ 0 + g", data, "lad").params, [1, 3, 2])
    # Level a fixes the maximum absolute residual at 5, so any b in [-3, 5] and c in [4, 5] tie.
    data = {"y": [0, 10, 0, 1, 2, 0, 0, 9], "g": list("aabbbccc"), "w": [1, 1, 1, 1, 2, 1, 1, 1]}
    assert_close(fr.fit("y ~ 0 + g", data, "minimax").params, [5, 1, 4])
    assert_close(fr.fit("y ~ 0 + g", data, "minimax", weights="w").params, [5, 1.25, 4])


@pytest.mark.parametrize("seed", range(4))
def test_tie_breaking_matches_scipy_minimize(seed):
    data = make_regression_data(24, seed=seed).round({"y": 0})
    y, x = (frame.to_numpy() for frame in fr.design_matrices("y ~ g + h", data))
    column_count = x.shape[1]
    for solver, slack_columns in (("lad", np.eye(24)), ("minimax", np.ones((24, 1)))):
        # The variables are the coefficients, then upper bounds on the absolute residuals.
        costs = np.r_[np.zeros(column_count), np.ones(slack_columns.shape[1])]
        constraint_matrix = np.block([[x, -slack_columns], [-x, -slack_columns]])
        upper_bounds = np.r_[y, -y]
        lp_solution = linprog(costs, constraint_matrix, upper_bounds, bounds=(None, None))
        optimality_constraint = LinearConstraint(
            np.vstack([constraint_matrix, costs]), ub=np.r_[upper_bounds, lp_solution.fun + 1e-9]
        )
        tie_break_solution = minimize(
            lambda variables: np.mean((y - x @ variables[:column_count]) ** 2),
            lp_solution.x,
            constraints=optimality_constraint,
            tol=1e-12,
        )
        assert_close(
            fr.fit("y ~ g + h", data, solver).params, tie_break_solution.x[:column_count], atol=1e-4
        )


def test_lad_recovers_exact_fit_of_most_rows():
    data = make_regression_data(2500, level_count=20).assign(x=lambda d: 1e5 + d.x.round())
    data["y"] = data.x + 1000 * (np.arange(2500) % 50 == 0)
    assert_close(fr.fit("y ~ g * x", data, "lad").fittedvalues, data.x)


def test_minimax_matches_chebyshev_approximation():
    x = np.linspace(-1, 1, 2001)
    # The minimax cubic approximation of x^4 on [-1, 1] is x^2 - 1/8 (Chebyshev).
    assert_close(
        fr.fit("y ~ x + I(x^2) + I(x^3)", {"x": x, "y": x**4}, "minimax").params,
        [-0.125, 0, 1, 0],
        atol=1e-6,
    )


@pytest.mark.parametrize(
    "formula",
    ["Balance ~ . - ID", "Balance ~ 0 + Limit + Rating", "Balance ~ poly(Limit, 4, raw=True)"],
)
def test_gradient_descent_converges_to_ols(formula):
    credit = fr.read("ISLR::Credit")
    fit = fr.fit(formula, credit, "gd")
    assert_close(fit.params, fr.ols(formula, credit).params, 1e-6)
    assert fit.loss.is_monotonic_decreasing


def test_gradient_descent_matches_reference_iteration(data):
    z = np.c_[np.ones(300), ((x := data[["x", "z"]]) - x.mean()) / x.std(ddof=0)]
    beta = np.zeros(3)
    for _ in range(7):
        beta -= 0.7 * 2 * z.T @ (z @ beta - data.y) / 300
    fit = fr.fit("y ~ x + z", data, "gd", learning_rate=0.7, steps=7)
    assert_close(fit.fittedvalues, z @ beta)
    assert_close(fit.loss[7], np.mean((data.y - z @ beta) ** 2))
    with pytest.raises(fr.ConvergenceError, match=r"learning_rate=1\.5"):
        fr.fit("y ~ x + z", data, "gd", learning_rate=1.5)


def test_grid_search_matches_ols_and_limits_evaluations(data):
    for formula in ("y ~ x + z", "y ~ 0 + x + I(x^2)", "y ~ x + I(x^2)", "y ~ 1"):
        assert_close(fr.fit(formula, data, "grid").params, fr.ols(formula, data).params, 1e-4)
    linear_data = {"x": [0, 1, 2], "y": [1.1, 2.9, 5.1]}
    ranges = {"Intercept": (0, 4), "x": (0, 4)}
    assert_close(fr.fit("y ~ x", linear_data, "grid", points=5, ranges=ranges).params, [1, 2])
    with pytest.raises(fr.SettingError, match="194,481 evaluations"):
        fr.fit("y ~ x * z", data, "grid")


@pytest.mark.slow
@pytest.mark.parametrize("rhs", ["x + {g} + {h}", "{g} * x", "0 + {g} + {h}"])
@pytest.mark.parametrize(
    ("solver", "options"), [("lad", {}), ("lad", {"quantile": 0.25}), ("minimax", {})]
)
@settings(max_examples=20)
@given_seed_and_contrast
def test_lad_and_minimax_are_invariant_to_coding(solver, options, rhs, seed, contrast):
    assert_invariant_to_coding(seed, contrast, solver, rhs, **options)


@settings(max_examples=20)
@given_seed_and_contrast
def test_grid_search_is_invariant_to_coding(seed, contrast):
    assert_invariant_to_coding(seed, contrast, "grid", "{h}")


@pytest.mark.parametrize("formula", ["y ~ x + near", "y ~ 0 + x + near"])
@pytest.mark.parametrize("perturbation", [1e-2, 1e-4, 1e-6])
def test_grid_search_reaches_minimum_loss_on_collinear_columns(data, formula, perturbation):
    data = data.assign(near=data.x + perturbation * data.z)
    fit = fr.fit(formula, data, "grid")
    assert_close(fit.fittedvalues, smf.ols(formula, data).fit().fittedvalues, atol=1e-6)
    assert not fit.notes


def test_explicit_grid_reports_excess_loss():
    ranges = {"Intercept": (0, 4), "x": (0, 4)}
    fit = fr.fit(
        "y ~ x", {"x": [0, 1, 2], "y": [1.25, 3.25, 5.25]}, "grid", points=5, ranges=ranges
    )
    assert "is 0.0625 above" in fit.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rhs", "options"),
    [
        ("x + {g}", {}),
        ("x + {g} + {h}", {"bandwidth": 0.3}),
        ("x + z + {g}", {"bandwidth": 0.5, "degree": 2}),
        ("x + {g}", {"bandwidth": 0.4, "robust": True}),
        ("x + {g}", {"span": 0.5, "robust": True}),
        ("x + {g}", {"neighbors": 6}),
        ("x + {g} + {h}", {"neighbors": 5, "kernel": "uniform", "degree": 0}),
    ],
)
@settings(max_examples=20)
@given_seed_and_contrast
def test_lwlr_is_invariant_to_coding(rhs, options, seed, contrast):
    assert_invariant_to_coding(seed, contrast, "lwlr", rhs, **options)
