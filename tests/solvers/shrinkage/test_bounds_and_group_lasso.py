"""Bounded coefficients and the group lasso, against SciPy and the optimality conditions."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special
from support import assert_close, make_glm_data, make_regression_data

import formulareg as fr
from formulareg.cli.main import cli

bound_pairs = st.sampled_from([(0, None), (None, 0), (0.7, 2), (-0.2, 0.1), (-3, -2), (None, None)])


def make_bound_arrays(fit, bounds):
    """Expand `bounds` by term into lower and upper bounds by coefficient, infinite if unset."""
    pairs = [bounds.get(label.split("[")[0], (None, None)) for label in fit.params.index]
    lower, upper = np.array(pairs, float).T
    return np.nan_to_num(lower, nan=-np.inf), np.nan_to_num(upper, nan=np.inf)


@given(
    st.fixed_dictionaries(dict.fromkeys("xzh", bound_pairs)),
    st.sampled_from([0, 0.3]),
    st.integers(0, 99),
)
def test_bounded_ridge_matches_scipy(bounds, alpha, seed):
    data = make_regression_data(50, 3, seed)
    fit = fr.ridge("y ~ x + z + h + w", data, alpha=alpha, bounds=bounds)
    y, x = (matrix.to_numpy() for matrix in fr.design_matrices(fit.formula, data))
    augmented_x = np.vstack([x, np.diag(x.std(axis=0)) * np.sqrt(alpha * 50)])
    expected = optimize.lsq_linear(
        augmented_x, np.r_[y, np.zeros(6)], make_bound_arrays(fit, bounds), "bvls", 1e-14
    )
    assert_close(fit.params, expected.x, 1e-7, 1e-9)


@given(
    st.fixed_dictionaries(dict.fromkeys("xzh", bound_pairs)),
    st.sampled_from([None, "binomial"]),
    st.integers(0, 99),
)
def test_bounded_lasso_is_a_proximal_gradient_fixed_point(bounds, family, seed):
    data = make_glm_data("binomial", seed, 80)
    fit = fr.lasso("y ~ x + z + h + w", data, alpha=0.02, bounds=bounds, family=family)
    y, x = (matrix.to_numpy() for matrix in fr.design_matrices(fit.formula, data))
    slopes, (lower, upper) = fit.params.to_numpy(), make_bound_arrays(fit, bounds)
    negative_gradient = (y - (special.expit(x @ slopes) if family else x @ slopes)) @ x / 80
    stepped_slopes, penalties = slopes + negative_gradient, 0.02 * x.std(axis=0)
    assert_close(
        (np.sign(stepped_slopes) * (np.abs(stepped_slopes) - penalties).clip(0)).clip(lower, upper),
        slopes,
        0,
        1e-6,
    )


def test_bounds_hold_along_a_cross_validated_path(data):
    fit = fr.lasso("y ~ x + z + g", data, bounds={"z": (0, None), "x": (None, 0.25)})
    assert (fit.path["z"].min(), fit.path["x"].max()) == (0, 0.25)
    with pytest.raises(fr.SettingError, match="lower and an upper"):
        fr.ridge("y ~ x", data, bounds={"x": (1, 0)})


@given(st.sampled_from([0.5, 0.1, 0.01]), st.integers(0, 99), st.sampled_from([25, 200]))
def test_group_lasso_satisfies_kkt_conditions(alpha, seed, row_count):
    data = make_regression_data(row_count, 4, seed).assign(v=lambda d: np.sin(d.index))
    fit = fr.lasso("y ~ g + x * z + bs(v, df=4)", data, alpha=alpha, grouped=True)
    x = fr.design_matrices(fit.formula, data)[1].iloc[:, 1:]
    x -= x.mean()
    blocks = [x.filter(regex=pattern).to_numpy() for pattern in ("^g", "^x$", "^z$", "^bs", ":")]
    main_effect_columns = np.hstack(blocks[1:3])
    blocks[-1] = (
        blocks[-1] - main_effect_columns @ np.linalg.lstsq(main_effect_columns, blocks[-1])[0]
    )
    bases = [np.linalg.qr(block).Q * np.sqrt(row_count) for block in blocks]
    slopes = np.linalg.lstsq(np.hstack(bases), fit.fittedvalues - data.y.mean())[0]
    for basis, group_slopes in zip(
        bases, np.split(slopes, np.cumsum([b.shape[1] for b in bases])), strict=False
    ):
        negative_gradient, penalty = (
            fit.resid.to_numpy() @ basis / row_count,
            alpha * np.sqrt(len(group_slopes)),
        )
        if (group_norm := np.linalg.norm(group_slopes)) > 1e-9:
            assert_close(negative_gradient, penalty * group_slopes / group_norm, 0, 1e-6)
        else:
            assert np.linalg.norm(negative_gradient) <= penalty * (1 + 1e-6)


def test_group_lasso_is_invariant_to_coding(data):
    formulas = "y ~ x * g + h", "y ~ I(x - 9) * C(g, Sum) + C(h, ref='w')"
    fit, recoded_fit = (fr.lasso(formula, data, grouped=True) for formula in formulas)
    assert_close(fit.fittedvalues, recoded_fit.fittedvalues, 1e-6)
    assert_close(fit.cv, recoded_fit.cv, 1e-3)
    is_zero = fit.path.filter(regex=r"^h\[") == 0
    assert is_zero.nunique(axis=1).max() == 1 < is_zero.nunique().min()


def test_cli_applies_bounds_option():
    args = ["fit", "Sales ~ TV + Radio", "marketing", "--solver", "ridge", "--format", "json"]
    output = CliRunner().invoke(cli, [*args, "--bounds", "TV:0.5:inf,Radio:None:-1"]).output
    assert list(json.loads(output)["params"].values())[1:] == [0.5, -1]


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_inactive_bounds_do_not_change_fit_with_fixed_effects(l1_ratio, data):
    unbounded_fit = fr.lasso("y ~ x + z + firm | g + firm", data, alpha=0.05, l1_ratio=l1_ratio)
    assert_close(unbounded_fit.update(bounds={"x": (0, None)}).params, unbounded_fit.params, 1e-7)
