"""The covariance estimators, on the scores and bread of models that statsmodels fitted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from statsmodels.stats.sandwich_covariance import cov_cluster
from support import assert_close

import formulareg as fr
from formulareg.estimation.covariance.clustered import get_cluster_dimensions
from formulareg.estimation.covariance.sandwich import get_estimator
from formulareg.estimation.covariance.scores import SampleCounts
from formulareg.estimation.covariance_matrix import Covariance, RowScores
from formulareg.solvers.ols import OLS

ROW_COUNT = 400


@dataclass
class ExternalModel:
    """A `ScoredModel` from a bread and gradients of shape (n_rows, n_parameters)."""

    design: Any
    gradients: np.ndarray
    bread: np.ndarray

    @property
    def classical_covariance(self):
        return Covariance(np.zeros((1, 1)), np.zeros((1, len(self.bread))), self.bread)

    @property
    def df_resid(self):
        return len(self.gradients) - len(self.bread)

    @property
    def counts(self):
        cluster_counts = tuple(map(len, get_cluster_dimensions(self.design).values()))
        return SampleCounts(len(self.gradients), self.df_resid, cluster_counts)

    def reduce_scores(self, task, needs_leverage=False, **options):
        def score_block(block, batch):
            gradients = self.gradients[block.start : block.start + len(block)]
            return task(block, RowScores(np.zeros(len(block)), self.bread @ gradients.T))

        return self.design.reduce(score_block, positions=True, **options), []


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, ROW_COUNT))
    utilities = np.c_[0 * x, x - z, 0.5 * z] + rng.gumbel(size=(ROW_COUNT, 3))
    return pd.DataFrame(
        {
            "y": utilities.argmax(axis=1),
            "x": x,
            "z": z,
            "firm": rng.integers(25, size=ROW_COUNT),
            "year": rng.integers(12, size=ROW_COUNT),
        }
    )


def build_multinomial(data):
    return sm.MNLogit(data["y"].to_numpy(), sm.add_constant(data[["x", "z"]].to_numpy()))


def build_external_model(data, cluster=None):
    """Return statsmodels' multinomial fit as a `ScoredModel`, on the design that a solver gets."""
    designs = []

    class RecordingSolver(OLS):
        def solve(self, problem):
            designs.append(problem.design)
            return super().solve(problem)

    fr.fit("y ~ x + z", data, RecordingSolver(cluster=cluster))
    multinomial = build_multinomial(data)
    params = multinomial.fit(disp=False).params.ravel(order="F")
    bread = np.linalg.inv(-multinomial.hessian(params))
    return ExternalModel(designs[0], multinomial.score_obs(params), bread)


@pytest.mark.parametrize(("cov_type", "max_lag"), [("nonrobust", None), ("HC0", None), ("HAC", 3)])
def test_multinomial_scores_give_the_covariance_of_statsmodels(data, cov_type, max_lag):
    options = {"cov_kwds": {"maxlags": max_lag}} if max_lag else {}
    expected = build_multinomial(data).fit(disp=False, cov_type=cov_type, **options)
    estimate = get_estimator(cov_type, max_lag).estimate(build_external_model(data))
    assert_close(estimate.covariance.slope_covariance, expected.cov_params())
    assert (estimate.df, estimate.correction, estimate.max_lag) == (expected.df_resid, 1, max_lag)


def test_hc1_counts_the_parameters_of_every_equation(data):
    expected = build_multinomial(data).fit(disp=False, cov_type="HC0")
    estimate = get_estimator("HC1").estimate(build_external_model(data))
    correction = ROW_COUNT / expected.df_resid
    assert_close(estimate.covariance.slope_covariance, expected.cov_params() * correction)


def test_clustered_multinomial_scores_give_the_covariance_of_statsmodels(data):
    expected = build_multinomial(data).fit(
        disp=False, cov_type="cluster", cov_kwds={"groups": data["firm"].to_numpy()}
    )
    estimate = get_estimator("cluster").estimate(build_external_model(data, "firm"))
    assert_close(estimate.covariance.slope_covariance, expected.cov_params())
    assert (estimate.df, estimate.summary_items) == (24, {"No. Clusters": 25})


def test_two_way_clusters_subtract_their_intersection(data):
    model = build_external_model(data, ["firm", "year"])
    by_firm, by_year, by_both = (
        cov_cluster((model.gradients, model.bread), groups.to_numpy(), use_correction=False)
        for groups in (data["firm"], data["year"], data["firm"] * 12 + data["year"])
    )
    correction = 12 / 11 * (ROW_COUNT - 1) / (ROW_COUNT - 6)
    estimate = get_estimator("cluster").estimate(model)
    assert_close(estimate.covariance.slope_covariance, (by_firm + by_year - by_both) * correction)
    assert estimate.df == 11
