"""Accuracy, monotonicity, tuning and numerical routines of calibrated lattice models.

The reference is TensorFlow Lattice's recorded test error, SciPy or a brute-force computation.
"""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from invariance import assert_invariant_to_coding, given_seed_and_contrast, make_edge_case_data
from scipy.interpolate import RegularGridInterpolator
from scipy.optimize import lsq_linear
from support import assert_close, load_dataset, make_regression_data

import formulareg as fr
from formulareg.estimation.optimize.quadratic_program import QuadraticProgram
from formulareg.solvers.lattices.interpolation import KeypointPositions
from formulareg.solvers.lattices.parameterization import LatticeLayout
from formulareg.solvers.lattices.table_basis import TableBasis

seeds = st.integers(0, 9999)


@pytest.mark.parametrize(
    ("dataset_name", "formula", "monotone", "tensorflow_mse"),
    [
        ("Advertising.csv", "sales ~ .", dict.fromkeys(["TV", "radio"], "increasing"), 0.258),
        (
            "Advertising.csv",
            "sales ~ TV + radio",
            dict.fromkeys(["TV", "radio"], "increasing"),
            0.258,
        ),
        (
            "diabetes.csv",
            "y ~ .",
            dict.fromkeys(["bmi", "bp", "s5"], "increasing") | {"s3": "decreasing"},
            2950,
        ),
    ],
)
def test_held_out_mse_is_below_tensorflow_lattice(dataset_name, formula, monotone, tensorflow_mse):
    data = load_dataset(dataset_name)
    is_held_out = np.arange(len(data)) % 4 == 3
    fit = fr.lattice(formula, data[~is_held_out], monotone=monotone)
    assert fit.score(data[is_held_out])["mse"] < tensorflow_mse


@pytest.mark.parametrize("lattice_size", [2, 4])
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_monotonicity_holds_when_data_violates_it(data, lattice_size):
    data = data.assign(y=data.y + data.x * data.z)
    fit = fr.lattice(
        "y ~ x + z + h",
        data,
        monotone={"x": "increasing", "z": "decreasing"},
        lattice_size=lattice_size,
        smoothness=1e-4,
    )
    grid = pd.MultiIndex.from_product(
        [np.linspace(-5, 15, 90), np.linspace(-6, 6, 70), list("uvw")], names=list("xzh")
    )
    predictions = fit.predict(grid.to_frame()).to_numpy().reshape(90, 70, 3)
    assert np.diff(predictions, axis=0).min() >= 0
    assert np.diff(predictions, axis=1).max() <= 0


def test_fitted_values_interpolate_table_at_calibrated_inputs():
    data = make_regression_data(1500).assign(
        y=lambda d: (d.x - 5) ** 2 * (2 + np.tanh(d.z)) + 9 * (d.h == "v")
    )
    assert fr.lattice("y ~ x + z + h", data).rsquared > 0.995
    fit = fr.lattice("y ~ x + z", data, lattice_size=3, keypoints=6, smoothness=0.01)
    solution = fit._fit.solution
    calibrated_inputs = [
        np.interp(data[name], *interpolation_points)
        for name, *interpolation_points in zip(
            "xz", solution.keypoints, solution.calibrators, strict=True
        )
    ]
    assert_close(
        fit.fittedvalues,
        RegularGridInterpolator([[0, 0.5, 1]] * 2, fit.table)(np.transpose(calibrated_inputs)),
    )


def test_too_many_predictors_raise_setting_error():
    wide_data = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 14))).add_prefix("x")
    with pytest.raises(fr.SettingError, match="allows 12 predictors"):
        fr.lattice("x0 ~ .", wide_data)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rhs", "options"),
    [
        ("x + z + {g}", {"smoothness": 0.01}),
        ("x + {g} + {h}", {"folds": "fold"}),
        ("{g} + {h}", {"smoothness": 0.001}),
    ],
)
@settings(max_examples=20)
@given_seed_and_contrast
def test_lattice_is_invariant_to_coding(rhs, options, seed, contrast):
    assert_invariant_to_coding(seed, contrast, "lattice", rhs, **options)


@pytest.mark.parametrize("value", [True, False])
def test_lattice_accepts_constant_boolean_predictor(data, value):
    data = data.assign(flag=value, y=2 * data.x)
    assert_close(fr.lattice("y ~ x + flag", data, smoothness=0.1).fittedvalues, data.y, atol=1e-5)


@settings(max_examples=25)
@given(seeds, st.integers(2, 3), st.sampled_from([None, 0, 1e-6, 1]))
@pytest.mark.filterwarnings("ignore:The prediction extrapolates")
def test_lattice_is_monotone_on_random_data(seed, lattice_size, smoothness):
    data, rng = make_edge_case_data(seed), np.random.default_rng(seed)
    signs = dict(zip("xz", rng.choice([-1, 1], 2), strict=True))
    monotone = {name: "increasing" if sign > 0 else "decreasing" for name, sign in signs.items()}
    options = {"monotone": monotone, "lattice_size": lattice_size, "smoothness": smoothness}
    fit = fr.lattice("y ~ x + z + C(g)", data, weights="w", **options)
    new_data = data.sample(500, replace=True, random_state=seed)
    new_data = new_data.assign(x=rng.uniform(-2, 22, 500), z=rng.normal(0, 2, 500))
    for name, sign in signs.items():
        shifted_data = new_data.assign(
            **{name: new_data[name] + sign * 10 ** rng.uniform(-4, 1, 500)}
        )
        assert (fit.predict(shifted_data).to_numpy() >= fit.predict(new_data).to_numpy()).all()


@settings(max_examples=20)
@given(seeds)
def test_single_unpenalized_term_equals_nonnegative_least_squares_on_ramps(seed):
    data = make_regression_data(200, seed=seed)
    options = {"monotone": {"x": "increasing"}, "keypoints": 9, "smoothness": 0}
    fit = fr.lattice("y ~ x", data, weights="w", **options)
    keypoints, sqrt_weights = fit.solution.keypoints[0], np.sqrt(data.w.to_numpy())
    ramps = np.clip((data.x.to_numpy()[:, None] - keypoints[:-1]) / np.diff(keypoints), 0, 1)
    x = np.c_[np.ones(200), ramps]
    bounds = np.r_[-np.inf, np.zeros(8)], np.inf
    expected = lsq_linear(x * sqrt_weights[:, None], data.y * sqrt_weights, bounds, method="bvls")
    assert_close(fit.fittedvalues, x @ expected.x, atol=1e-4)


@settings(max_examples=20)
@given(seeds)
def test_hat_basis_moments_match_dense_columns(seed):
    rng = np.random.default_rng(seed)
    keypoints = [
        np.sort(rng.normal(size=keypoint_count)) for keypoint_count in rng.integers(1, 7, 3)
    ]
    columns = [np.r_[axis_keypoints[-1], rng.normal(size=49)] for axis_keypoints in keypoints]
    scales, vector = rng.normal(size=(3, 50)), rng.normal(size=50)
    hat_basis = np.array(
        [
            scale * np.interp(x, axis_keypoints, unit_vector)
            for x, axis_keypoints, scale in zip(columns, keypoints, scales, strict=True)
            for unit_vector in np.eye(len(axis_keypoints))
        ]
    )
    layout = LatticeLayout(TableBasis(3, 2, 3), keypoints, [False] * 3, np.zeros(3))
    positions = KeypointPositions.from_columns(layout, columns)
    assert_close(positions.compute_hat_gram(scales), hat_basis @ hat_basis.T, atol=1e-12)
    assert_close(positions.compute_hat_sums(scales * vector), hat_basis @ vector, atol=1e-12)


@settings(max_examples=20)
@given(seeds, st.integers(1, 4), st.integers(2, 4), st.integers(1, 4))
def test_table_gradient_matches_finite_differences(seed, axis_count, lattice_size, order):
    rng, basis = (
        np.random.default_rng(seed),
        TableBasis(axis_count, lattice_size, min(order, axis_count)),
    )
    coefficients, coordinates = (
        rng.normal(size=len(basis.degrees)),
        rng.uniform(size=(axis_count, 9)),
    )
    table = np.tensordot(coefficients, basis.vertex_values, 1)
    interpolator = RegularGridInterpolator([np.linspace(0, 1, lattice_size)] * axis_count, table)
    finite_differences = [
        (interpolator(coordinates.T + step) - interpolator(coordinates.T)) / 1e-7
        for step in 1e-7 * np.eye(axis_count)
    ]
    assert_close(
        basis.compute_gradient(coefficients, coordinates, basis.evaluate_basis(coordinates)),
        finite_differences,
        atol=1e-5,
    )


@settings(max_examples=20)
@given(seeds)
def test_quadratic_program_matches_active_set_enumeration(seed):
    rng = np.random.default_rng(seed)
    constraints = rng.normal(size=(5, 6))
    program = QuadraticProgram(constraints)
    for _ in range(3):  # each solve is warm-started from the previous one
        x, rhs = rng.normal(size=(12, 6)), rng.normal(size=6)
        candidates = []
        for active_count in range(6):
            for active_indices in combinations(range(5), active_count):
                active_constraints = constraints[list(active_indices)]
                kkt_matrix = np.block(
                    [
                        [x.T @ x, active_constraints.T],
                        [active_constraints, np.zeros((active_count, active_count))],
                    ]
                )
                candidates.append(
                    np.linalg.solve(kkt_matrix, np.r_[rhs, np.zeros(active_count)])[:6]
                )
        feasible_candidates = [
            candidate for candidate in candidates if (constraints @ candidate).min() > -1e-10
        ]
        expected = min(
            feasible_candidates,
            key=lambda candidate: np.sum((x @ candidate) ** 2) / 2 - rhs @ candidate,
        )
        assert_close(program.solve(x.T @ x, rhs), expected, atol=1e-8)


def test_cv_selects_more_keypoints_for_oscillating_than_linear_response():
    data = make_regression_data(3000)
    noise = np.random.default_rng(1).normal(0, 0.1, 3000)
    oscillating_fit = fr.lattice("y ~ x + z", data.assign(y=np.sin(2 * data.x) + data.z + noise))
    linear_fit = fr.lattice("y ~ x + z", data.assign(y=data.x + data.z + noise))
    assert (oscillating_fit.keypoints, linear_fit.keypoints) == (40, 10)
    assert oscillating_fit.ssr < 1.2 * np.sum(noise**2)


@pytest.mark.parametrize("options", [{}, {"keypoints": 7}, {"folds": 3, "seed": 1}])
def test_refit_with_tuned_settings_reproduces_fit(data, options):
    fit = fr.lattice("y ~ x + z + g", data, **options)
    assert fit.smoothness == fit.cv["mse"].idxmin()
    assert len(fit.solution.keypoints[0]) == options.get("keypoints", fit.keypoints)
    refit = fr.lattice("y ~ x + z + g", data, smoothness=fit.smoothness, keypoints=fit.keypoints)
    assert_close(refit.fittedvalues, fit.fittedvalues)


def test_cv_mse_with_two_keypoints_matches_least_squares(data):
    folds, residuals = np.arange(300) % 3, np.empty(300)
    data.loc[:5, "x"] = [-1, -1, -1, 11, 11, 11]  # every fold spans the full range of x
    for fold in range(3):
        train, test = data[folds != fold], data[folds == fold]
        coefficients = np.polyfit(train.x, train.y, 1, w=np.sqrt(train.w))
        residuals[folds == fold] = test.y - np.polyval(coefficients, test.x)
    fit = fr.lattice("y ~ x", data, weights="w", keypoints=2, folds=folds)
    assert_close(fit.cv["mse"], np.average(residuals**2, weights=data.w), 1e-7)


def test_fit_is_invariant_to_batching_and_threading(data, monkeypatch):
    single_batch_fit = fr.lattice("y ~ x + z + g", data, monotone={"x": "increasing"})
    monkeypatch.setattr("formulareg.solvers.lattices.training_rows._BATCH_ROWS", 50)
    monkeypatch.setattr("formulareg.solvers.lattices.tuning._MIN_THREADED_ROWS", 0)
    batched_fit = fr.lattice("y ~ x + z + g", data, monotone={"x": "increasing"})
    assert_close(batched_fit.cv, single_batch_fit.cv, 1e-6)
    assert_close(batched_fit.fittedvalues, single_batch_fit.fittedvalues, atol=1e-6)
