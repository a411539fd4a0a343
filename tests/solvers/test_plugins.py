"""A plug-in solver with its own solution, result class and chart, against statsmodels' GLM."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from support import ROOT, assert_close

import formulareg as fr
from formulareg.estimation.glm.iterates import set_working_response
from formulareg.families.counts import Poisson


@dataclass(frozen=True, eq=False, kw_only=True)
class FisherScoringSolution(fr.Linear):
    deviances: np.ndarray


class FisherScoringResult(fr.LinearResult, solution=FisherScoringSolution):
    def charts(self):
        line = fr.charts.Line(np.arange(len(self.solution.deviances)), self.solution.deviances)
        chart = fr.charts.Chart("Scoring", "step", "deviance", [line])
        return {**super().charts(), "scoring": lambda: chart}


@dataclass(frozen=True)
class FisherScoringSolver:
    """A Poisson regression solver that runs 12 Fisher scoring steps through `OLS.solve`."""

    def solve(self, problem):
        solution, deviances = fr.Linear(1.0, np.zeros(problem.width)), []
        for _ in range(12):
            working_problem = problem.with_transform(
                partial(set_working_response, Poisson(), solution, None)
            )
            solution = fr.OLS().solve(working_problem)
            deviances.append(working_problem.accumulator.deviance)
        return FisherScoringSolution(
            solution.intercept, solution.slopes, deviances=np.array(deviances)
        )


@pytest.fixture
def count_data(data):
    return data.assign(y=1 + np.random.default_rng(0).poisson(np.exp(data.x / 5)))


def test_solving_reweighted_problem_performs_fisher_scoring_step(count_data):
    fit = fr.fit("y ~ x + z + g + offset(z / 9)", count_data, FisherScoringSolver(), weights="w")
    options = {
        "family": sm.families.Poisson(),
        "offset": count_data.z / 9,
        "var_weights": count_data.w,
    }
    expected = smf.glm("y ~ x + z + g", count_data, **options).fit()
    assert_close(fit.params[expected.params.index], expected.params, 1e-7)
    assert_close(fit.solution.deviances[-1], expected.deviance)


def test_plugin_provides_result_class_and_chart(count_data, tmp_path):
    fit = fr.fit("y ~ x", count_data, FisherScoringSolver())
    fit.save(tmp_path / "m.json")
    for result in (fit, fr.load(tmp_path / "m.json")):
        assert type(result) is FisherScoringResult
        assert_close(result.plot("scoring").axes[0].lines[0].get_ydata(), fit.solution.deviances)
    assert "Scoring" in fit.plot_text("scoring")


@dataclass(frozen=True, eq=False, kw_only=True)
class HalvedSolution(fr.Linear):
    lost: np.ndarray


def test_plugin_solution_saved_in_format_2_loads():
    """Release 0.2.0 saved `HalvedSolution(1.0, [0.5], lost=[0.25])`, with the inherited fields."""
    fit = fr.load(ROOT / "tests/saved/v2/plugin/halved.json")
    assert_close(fit.solution.lost, [0.25])
    assert_close(fit.predict({"x": [0, 4]}), [1, 3])
