"""The Newton driver, on models that it was not written for."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, special

import formulareg as fr
from formulareg.estimation.optimize.newton import (
    InvalidStartError,
    NewtonModel,
    NewtonSettings,
    NewtonSolver,
    NewtonStatus,
    NewtonStep,
    iter_running_indices,
    minimize_objective,
)

SETTINGS = NewtonSettings(1e-14)


class DenseModel(NewtonModel):
    """A model whose evaluation is its gradient and its Hessian."""

    def propose_step(self, iterate, evaluation):
        gradient, hessian = evaluation
        step = np.linalg.solve(hessian, -gradient)
        return NewtonStep(iterate + step.reshape(iterate.shape), -gradient @ step)

    def halve_step(self, start, end):
        return (start + end) / 2


class MultinomialLogit(DenseModel):
    """An iterate has a row of coefficients for each level after the first."""

    def __init__(self, x, codes):
        self.x, self.indicators = x, np.eye(codes.max() + 1)[codes]

    def evaluate_iterate(self, iterate):
        x = self.x
        log_probabilities = special.log_softmax(np.c_[np.zeros(len(x)), x @ iterate.T], axis=1)
        probabilities = np.exp(log_probabilities[:, 1:])
        gradient = ((probabilities - self.indicators[:, 1:]).T @ x).ravel()
        weights = probabilities[:, :, None] * (np.eye(len(iterate)) - probabilities[:, None])
        hessian = np.einsum("iab,ij,ik->ajbk", weights, x, x).reshape(iterate.size, -1)
        return -(self.indicators * log_probabilities).sum(), (gradient, hessian)


class Hyperbola(DenseModel):
    """sqrt(1 + x^2) - 10, on which a full Newton step maps x to -x^3."""

    def evaluate_iterate(self, iterate):
        root = np.hypot(1, iterate)
        return root[0] - 10, (iterate / root, np.diag(root**-3))


def test_multinomial_logit_matches_statsmodels():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(400), rng.normal(size=(400, 2))]
    codes = (x @ rng.normal(size=(3, 4)) + rng.gumbel(size=(400, 4))).argmax(axis=1)
    solver = minimize_objective(MultinomialLogit(x, codes), np.zeros((3, 3)), SETTINGS)
    expected = sm.MNLogit(codes, x).fit(disp=False, tol=1e-12)
    assert_allclose(solver.step.end, expected.params.T, rtol=1e-9)
    standard_errors = np.sqrt(np.linalg.inv(solver.evaluation[1]).diagonal())
    assert_allclose(standard_errors, expected.bse.T.ravel(), rtol=1e-6)
    assert solver.record.status is NewtonStatus.CONVERGED


def test_overshooting_step_is_halved_and_recorded():
    # From 2, the step to -8 and its half, to -3, are rejected. Then -0.5, 2^-3, -2^-9 and 2^-27.
    record = minimize_objective(Hyperbola(), np.array([2.0]), SETTINGS).record
    assert record == (7, 2, pytest.approx(2.0**-54, rel=1e-6, abs=0), NewtonStatus.CONVERGED)


def test_iteration_limit_raises_failure_message():
    settings = NewtonSettings(1e-14, "No minimum found.", max_iterations=6)
    with pytest.raises(fr.ConvergenceError, match="No minimum found"):
        minimize_objective(Hyperbola(), np.array([2.0]), settings)


def test_non_finite_start_raises():
    with pytest.raises(InvalidStartError, match="starting values"):
        minimize_objective(Hyperbola(), np.array([np.nan]), SETTINGS)


def test_model_can_stop_iteration():
    class StoppingHyperbola(Hyperbola):
        def propose_step(self, iterate, evaluation):
            return super().propose_step(iterate, evaluation)._replace(should_stop=iterate[0] > 0)

    solver = minimize_objective(StoppingHyperbola(), np.array([-0.5]), SETTINGS)
    assert solver.record.status is NewtonStatus.STOPPED
    assert_allclose(solver.iterate, [0.125])


def test_oscillation_is_damped_if_noise_tolerance_is_set():
    class UnderestimatedCurvature(DenseModel):
        def evaluate_iterate(self, iterate):  # a full step maps x to -x
            return iterate[0] ** 2, (2 * iterate, np.eye(1))

    model, start = UnderestimatedCurvature(), np.array([1e-3])
    assert minimize_objective(model, start, SETTINGS._replace(noise_rtol=1e-9)).iterate == 0
    with pytest.raises(fr.ConvergenceError):
        minimize_objective(model, start, SETTINGS)


def test_models_that_share_passes_match_separate_runs():
    model, starts = Hyperbola(), np.array([[0.1], [2.0], [-30.0]])
    solvers = [NewtonSolver(model, start, SETTINGS) for start in starts]
    for indices in iter_running_indices(solvers):
        for index in indices:
            solvers[index].run_iteration(*model.evaluate_iterate(solvers[index].iterate))
    expected = [minimize_objective(model, start, SETTINGS).record for start in starts]
    assert [solver.record for solver in solvers] == expected


def test_null_deviance_with_offset_does_not_depend_on_units():
    rng = np.random.default_rng(1)
    x, offset = rng.uniform(size=(2, 200))
    y = rng.gamma(5, 1 / (5 * (2 + x + 3 * offset)))
    expected = optimize.minimize_scalar(
        lambda constant: sm.families.Gamma().deviance(y, 1 / (constant + 3 * offset)),
        bounds=(0.1, 10),
        options={"xatol": 1e-10},
    )
    data = {"x": x, "y": y * 1e-6, "o": 3e6 * offset}
    fit = fr.glm("y ~ x + offset(o)", data, "gamma", link="inverse")
    assert_allclose(fit.null_deviance, expected.fun, rtol=1e-9)
