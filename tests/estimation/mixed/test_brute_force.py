"""Linear mixed models against their dense covariance matrix."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from formulaic import model_matrix
from mixed_designs import draw_linear_model
from scipy import linalg, optimize
from support import assert_close

import formulareg as fr
from formulareg.linalg.symmetric_layout import DenseLayout, SparseLayout


def build_random_design(data, label, effects, levels):
    """Return the dense Z of one grouping factor, with the columns of each level together."""
    columns = [
        {"Intercept": 1.0, "f[T.q]": data.get("f") == "q", "f[T.r]": data.get("f") == "r"}.get(
            effect, data.get(effect)
        )
        for effect in effects
    ]
    keys = pd.MultiIndex.from_frame(data[list(levels.names)]) if ":" in label else data[label]
    codes = levels.get_indexer(keys)
    indicators = codes[:, None] == np.arange(len(levels))
    values = np.column_stack([np.broadcast_to(column, len(data)) for column in columns])
    return (indicators[:, :, None] * values[:, None, :]).reshape(len(data), -1)


class DenseModel:
    """The matrices of a fitted model, built from its data and its public results alone."""

    def __init__(self, fit, data, fixed_formula):
        self.fit, self.data = fit, data
        self.x = np.asarray(model_matrix(fixed_formula, data))
        self.y = data.y.to_numpy() - ("offset" in fit.formula) * data.get("o", 0)
        self.z = self.build_z(data)

    def build_z(self, data):
        effects = self.fit.random_effects.items()
        return np.hstack(
            [
                build_random_design(data, label, frame.columns, frame.index)
                for label, frame in effects
            ]
        )

    def build_g(self, covariances):
        level_counts = map(len, self.fit.random_effects.values())
        return linalg.block_diag(*map(np.kron, map(np.eye, level_counts), covariances, strict=True))

    def compute_deviance(self, covariances, scale, reml):
        root = np.linalg.cholesky(
            self.z @ self.build_g(covariances) @ self.z.T + np.diag(scale / self.data.w)
        )
        triangle = np.linalg.qr(linalg.solve_triangular(root, np.c_[self.x, self.y], lower=True)).R
        log_dets = (
            np.log(root.diagonal()).sum() + reml * np.log(abs(triangle.diagonal()[:-1])).sum()
        )
        df = len(self.y) - reml * self.x.shape[1]
        return 2 * log_dets + triangle[-1, -1] ** 2 + df * np.log(2 * np.pi)


def fit_random_model(seed):
    formula, data, reml = draw_linear_model(seed, max_group_count=6)
    fit = fr.mixed(formula, data, weights="w", reml=reml)
    fixed_formula = formula.partition("~")[2].partition("+ (")[0].replace("+ offset(o)", "")
    return DenseModel(fit, data, fixed_formula), reml


@pytest.mark.parametrize("seed", range(60))
def test_likelihood_equals_dense_likelihood(seed):
    model, reml = fit_random_model(seed)
    deviance = model.compute_deviance(model.fit.cov_re.values(), model.fit.scale, reml)
    assert -2 * model.fit.llf == pytest.approx(deviance, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_direct_search_does_not_improve_the_likelihood(seed):
    model, reml = fit_random_model(seed)
    fit, rng = model.fit, np.random.default_rng(seed)
    masks = [np.eye(len(frame)) if "||" in fit.formula else 1 for frame in fit.cov_re.values()]
    units = [
        np.array(
            [np.sqrt(fit.scale) / (model.data[name].std() if name in "xz" else 1) for name in frame]
        )
        for frame in fit.cov_re.values()
    ]
    roots = [
        linalg.sqrtm(frame / np.outer(unit, unit) + 1e-9 * np.eye(len(unit))).real
        for frame, unit in zip(fit.cov_re.values(), units, strict=True)
    ]

    def compute_deviance(parameters):
        changes = np.split(parameters[1:], np.cumsum([root.size for root in roots])[:-1])
        factors = [
            unit[:, None] * (root + mask * change.reshape(root.shape))
            for unit, root, mask, change in zip(units, roots, masks, changes, strict=True)
        ]
        return model.compute_deviance(
            [f @ f.T for f in factors], fit.scale * np.exp(parameters[0]), reml
        )

    start = rng.normal(size=1 + sum(root.size for root in roots)) / 20
    result = optimize.minimize(compute_deviance, start, options={"maxiter": 15})
    assert result.fun > -2 * fit.llf - 1e-5


def make_sparse_data(structure):
    """Return data whose second and third factors have 400 levels and more, sparsely crossed."""
    rng, row_count = np.random.default_rng(0), 2400
    a = np.arange(row_count) // 3
    b = {
        "nested": a // 2,
        "local": (a // 2 + rng.integers(3, size=row_count)) % 400,
        "crossed": rng.integers(400, size=row_count),
    }[structure]
    b = rng.permutation(400)[b]
    data = pd.DataFrame({"a": a, "b": b, "c": rng.integers(6, size=row_count), "w": 1.0})
    data["x"] = rng.normal(size=row_count)
    effects = rng.normal(size=(4, 800))
    data["y"] = effects[0, a] + effects[1, b] + effects[2, data.c] + (1 + effects[3, b]) * data.x
    return data.assign(y=data.y + rng.normal(size=row_count))


@pytest.mark.parametrize(
    ("structure", "layout_class"),
    [("nested", SparseLayout), ("local", SparseLayout), ("crossed", DenseLayout)],
)
@pytest.mark.slow
def test_sparse_designs_match_the_mixed_model_equations(structure, layout_class):
    data = make_sparse_data(structure)
    fit = fr.mixed("y ~ x + (1 | a) + (x | b) + (1 | c)", data)
    coupling = fit.solution.criterion.system.coupling
    assert isinstance(coupling.layout, layout_class)
    assert not coupling.is_dense
    model = DenseModel(fit, data, "x")
    covariances = [frame.to_numpy() for frame in fit.cov_re.values()]
    deviance = model.compute_deviance(covariances, fit.scale, True)
    assert -2 * fit.llf == pytest.approx(deviance, abs=1e-7)
    # A change in every variance has no first-order effect at the optimum.
    rng = np.random.default_rng(1)
    changes = [matrix * rng.uniform(0.5, 1.5) + np.ones_like(matrix) / 9 for matrix in covariances]
    above, below = (
        model.compute_deviance(
            [matrix + sign * change for matrix, change in zip(covariances, changes, strict=True)],
            fit.scale,
            True,
        )
        for sign in (1e-4, -1e-4)
    )
    assert abs(above - below) / 2e-4 < 1e-2
    assert_henderson_equations(
        model, data.assign(b=np.roll(data.b, 700), a=data.a + 300 * (data.index % 5 == 0))
    )


def assert_henderson_equations(model, new_data):
    """Assert that estimates, modes and prediction errors solve the mixed model equations."""
    fit, fixed_count = model.fit, model.x.shape[1]
    precision = model.build_g([np.linalg.inv(frame) for frame in fit.cov_re.values()])
    design = np.c_[model.x, model.z]
    information = design.T * (model.data.w.to_numpy() / fit.scale) @ design
    information[fixed_count:, fixed_count:] += precision
    covariance = np.linalg.inv(information)
    solution = covariance @ design.T @ (model.data.w * model.y / fit.scale)
    modes = np.concatenate([frame.to_numpy().ravel() for frame in fit.random_effects.values()])
    np.testing.assert_allclose(np.r_[fit.params, modes], solution, atol=1e-8)
    assert_close(fit.bse, np.sqrt(covariance.diagonal()[:fixed_count]), 1e-8)
    rows = np.c_[np.ones(len(new_data)), new_data.x, model.build_z(new_data)]
    prediction = fit.predict(new_data, interval="confidence", alpha=0.999)
    np.testing.assert_allclose(prediction["fit"], rows @ solution, atol=1e-8)
    # Near its center, Student's quantile is within 5% of the normal one for any df above 5.
    errors = (prediction["upper"] - prediction["fit"]) / 0.00125331
    ratios = errors / np.sqrt(np.vecdot(rows @ covariance, rows))
    assert ratios.between(0.99999, 1.06).all()
    assert ratios.median() < 1.01
    errors = [fit.solution.compute_mode_errors(index).T.ravel() for index in range(len(fit.cov_re))]
    expected_errors = np.sqrt(np.linalg.inv(information[fixed_count:, fixed_count:]).diagonal())
    assert_close(np.concatenate(errors), expected_errors, 1e-7)


def test_small_design_matches_the_mixed_model_equations():
    data = make_sparse_data("crossed").eval("a = a % 30").eval("b = b % 12").head(400)
    data = data.assign(
        w=1 + data.index % 3,
        y=data.y + np.sin(data.a) * (2 + data.x) + np.cos(3 * data.a) + 2 * np.cos(data.b),
    )
    fit = fr.mixed("y ~ x + (x | a) + (1 | b)", data, weights="w")
    assert_henderson_equations(DenseModel(fit, data, "x"), data.assign(b=data.b + 3))


@pytest.mark.parametrize(("origin", "unit"), list(product([0, 1e9], [1e-6, 1e6])))
def test_fit_does_not_depend_on_origin_or_units(origin, unit):
    data = fr.read("lme4::sleepstudy")
    expected = fr.mixed("Reaction ~ Days + (Days | Subject)", data, reml=False)
    data = data.assign(Days=(data.Days + origin) * unit, Reaction=data.Reaction + origin)
    fit = fr.mixed("Reaction ~ Days + (Days | Subject)", data, reml=False)
    assert fit.llf == pytest.approx(expected.llf, abs=1e-4)
    assert_close(
        fit.coef_table().loc["Days", ["df", "t"]],
        expected.coef_table().loc["Days", ["df", "t"]],
        1e-4,
    )


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e5])
def test_dominant_group_variance_matches_one_way_anova(ratio):
    rng = np.random.default_rng(0)
    y = ratio * rng.normal(size=(30, 1)) + rng.normal(size=(30, 5))
    fit = fr.mixed("y ~ (1 | g)", {"y": y.ravel(), "g": np.arange(150) // 5})
    within = y.var(axis=1, ddof=1).mean()
    assert_close(
        [fit.scale, fit.cov_re["g"].iloc[0, 0]],
        [within, y.mean(axis=1).var(ddof=1) - within / 5],
        1e-4,
    )


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("Reaction ~ Days + (1 | one)", "one has one level"),
        ("Reaction ~ Days + (1 | Subject:Days)", "180 random effects for 180 observations"),
        ("Reaction ~ Days + (factor(Days) | Subject)", "180 random effects for 180"),
        ("Reaction ~ factor(Subject) + (1 | Subject)", "already give each level of Subject"),
        ("Reaction ~ Days + (one | Subject)", "one of Subject is not identified"),
        ("I(Subject / 7) ~ Days + (1 | Subject)", "fits the response exactly"),
        ("I(2 * Days) ~ Days + (1 | Subject)", "fits the response exactly"),
        ("Reaction ~ Days", "requires a random-effects term"),
    ],
)
def test_unidentified_model_raises_with_the_cause(formula, message):
    with pytest.raises(fr.FormulaRegError, match=message):
        fr.mixed(formula, fr.read("lme4::sleepstudy").assign(one=1))


def test_redundant_random_effects_are_noted():
    fit = fr.mixed("score ~ Machine + (1 | Worker) + (0 + Machine | Worker)", "nlme::Machines")
    expected = fr.mixed("score ~ Machine + (0 + Machine | Worker)", "nlme::Machines")
    assert_close(fit.coef_table(), expected.coef_table(), 1e-3)
    assert "not separately identified" in str(fit.summary())
    assert "not separately identified" not in str(expected.summary())


def test_aliased_fixed_effect_is_nan():
    fit = fr.mixed("Reaction ~ Days + I(2 * Days) + (Days | Subject)", "lme4::sleepstudy")
    expected = fr.mixed("Reaction ~ Days + (Days | Subject)", "lme4::sleepstudy")
    assert fit.coef_table().iloc[2].isna().all()
    assert_close(fit.coef_table().iloc[:2], expected.coef_table(), 1e-6)
    assert_close(fit.llf, expected.llf)


@pytest.mark.parametrize(("seed", "lme4_deviance"), [(250, -315.542791), (984, 54.763456)])
def test_boundary_that_is_a_local_minimum_is_left(seed, lme4_deviance):
    formula, data, reml = draw_linear_model(seed, has_small_groups=True)
    assert -2 * fr.mixed(formula, data, weights="w", reml=reml).llf < lme4_deviance + 1e-6
