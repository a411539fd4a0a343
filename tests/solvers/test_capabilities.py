"""The operations that each solver supports, against the table in docs/capabilities.md.

An unsupported operation must raise an error that matches its footnote in the table. The `check_`
methods also compare a supported one with an equivalent model or an independent calculation.
test_capability_values.py, which is slow, does so for the other operations.
`PYTHONPATH=tests python tests/solvers/test_capabilities.py` regenerates the table.
"""

import re
import warnings
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from support import ROOT, assert_close, make_regression_data, write_parquet_parts

import formulareg as fr
from formulareg.cli.session import Session
from formulareg.sklearn import FormulaRegressor
from formulareg.solvers import BUILT_IN_SOLVERS

PAGE_PATH = ROOT / "docs/capabilities.md"
TABLE_PATTERN = re.compile(r"(?m)(?:^\|.*\n)+")
# The error message pattern for each footnote key of the table.
ERROR_PATTERNS = {
    "a": "It is (a setting|an attribute) of",
    "b": "cannot absorb fixed effects",
    "c": "requires all rows in memory",
    "d": "It has no coefficients",
    "e": "Classical standard errors and tests|gives no standard errors",
    "f": "but no prediction intervals",
    "g": "statsmodels does not estimate smoothing parameters|mixed models of statsmodels",
}
FORMULAS = {"gam": "y ~ s(x, k=5) + g", "mixed": "y ~ x + g + (1 | firm)"}
# Hyperparameter tuning is tested elsewhere, and would dominate the run time here.
SOLVER_SETTINGS = {
    "glm": {"family": "poisson"},
    "ridge": {"alpha": 0.1},
    "lasso": {"alpha": 0.05},
    "stagewise": {"steps": 50},
    "pcr": {"components": 1},
    "pls": {"components": 1},
    "lwlr": {"bandwidth": 2.0},
    "lattice": {"smoothness": 0.1, "keypoints": 3},
}
RTOL, ATOL = 1e-4, 1e-6
DRAW_COUNT = 6
# These estimate an error variance from precision weights, which differ from repeated rows.
PRECISION_WEIGHT_SOLVERS = {"gam", "mixed", "huber"}


class SolverCase:
    """A solver with the data, formula and settings on which `OPERATIONS` run."""

    def __init__(self, solver, directory):
        self.solver = solver
        self.directory = directory
        self.settings = SOLVER_SETTINGS.get(solver, {})
        data = make_regression_data(90, level_count=2)
        firms = data.firm % 8
        counts = (data.y.abs() + 2 * (firms % 3) + 2 * (data.g == "g001")).round()
        self.data = data.assign(y=counts, firm=firms, repeats=1 + data.index % 3)
        self.data_with_missing = self.data.assign(x=data.x.mask(data.firm == 0))
        self.formula = FORMULAS.get(solver, "y ~ x + g")

    def fit(self, formula_suffix="", data=None, **options):
        training_data = self.data if data is None else data
        return fr.fit(
            self.formula + formula_suffix, training_data, self.solver, **self.settings | options
        )

    @cached_property
    def result(self):
        return self.fit()

    def assert_same_predictions(self, actual, expected):
        assert str(actual.summary())
        assert_close(actual.predict(self.data), expected.predict(self.data), RTOL, ATOL)

    @cached_property
    def repeated_result(self):
        return self.fit(data=self.data.loc[self.data.index.repeat(self.data.repeats)])

    def check_weights(self):
        result = self.fit(weights="repeats")
        if self.solver in PRECISION_WEIGHT_SOLVERS:
            scaled_data = self.data.assign(repeats=3 * self.data.repeats)
            self.assert_same_predictions(result, self.fit(data=scaled_data, weights="repeats"))
            assert not np.allclose(result.predict(self.data), self.result.predict(self.data))
        else:
            self.assert_same_predictions(result, self.repeated_result)

    def check_frequency_weights(self):
        self.assert_same_predictions(self.fit(freq_weights="repeats"), self.repeated_result)

    def check_offset(self):
        result, offset = self.fit(" + offset(z / 9)"), self.data.z / 9
        assert str(result.summary())
        if self.solver == "glm":  # a Poisson exposure is equivalent to a weighted rate
            exposure = np.exp(offset)
            rates = self.data.assign(y=self.data.y / exposure, w=exposure)
            expected = self.fit(data=rates, weights="w").predict(self.data) * exposure
        else:
            expected = self.fit(data=self.data.assign(y=self.data.y - offset)).predict(self.data)
            expected += offset
        assert_close(result.predict(self.data), expected, RTOL, ATOL)

    def check_by_groups(self):
        predictions = self.fit(by="h").predict(self.data)
        rows = self.data[self.data.h == self.data.h[0]]
        assert_close(predictions[rows.index], self.fit(data=rows).predict(rows), RTOL, ATOL)

    def check_streaming(self):
        result = self.fit(data=write_parquet_parts(self.data, self.directory))
        self.assert_same_predictions(result, self.result)

    def check_slopes(self):
        actual, step = self.result.slopes("x"), 1e-5
        upper, lower = (
            self.result.predict(self.data.assign(x=self.data.x + shift)) for shift in (step, -step)
        )
        assert_close(actual.iloc[:, 0], [(upper - lower).mean() / (2 * step)], 1e-2, ATOL)

    def check_statsmodels(self):
        assert_close(self.result.to_statsmodels().params, self.result.params, 1e-3, ATOL)

    def check_save_and_load(self):
        self.result.save(self.directory / "model.json")
        self.assert_same_predictions(fr.load(self.directory / "model.json"), self.result)

    def check_repl(self):
        session, settings = Session(), (f"{key}={value}" for key, value in self.settings.items())
        self.data.to_csv(path := self.directory / "data.csv", index=False)
        session.execute_line(f"use `{path}`")
        session.execute_line(f"solver {self.solver} {' '.join(settings)}")
        session.execute_line(self.formula)
        session.execute_line(f"save `{self.directory / 'repl.json'}`")
        self.assert_same_predictions(fr.load(self.directory / "repl.json"), self.result)

    def check_sklearn(self):
        estimator = FormulaRegressor(self.formula, self.solver, **self.settings)
        predictions = estimator.fit(self.data, self.data.y).predict(self.data)
        assert_close(predictions, self.result.predict(self.data), RTOL, ATOL)


OPERATIONS = {
    "`weights=`": SolverCase.check_weights,
    "`freq_weights=`": SolverCase.check_frequency_weights,
    "`offset()`": SolverCase.check_offset,
    "`by=`": SolverCase.check_by_groups,
    '`missing="impute"`': lambda case: case.fit(" - g", case.data_with_missing, missing="impute"),
    "`family=`": lambda case: case.fit(family="poisson"),
    "fixed effects": lambda case: case.fit(" | firm"),
    "`cluster=`": lambda case: case.fit(cluster="firm").bse,
    "streamed files": SolverCase.check_streaming,
    "`params`": lambda case: case.result.params,
    "`bse`, `conf_int`": lambda case: (case.result.bse, case.result.conf_int()),
    "`test`": lambda case: case.result.test("`g[T.g001]` = 0"),
    "`anova`": lambda case: case.result.anova(2),
    "`aic`": lambda case: case.result.aic,
    "`bootstrap`": lambda case: case.result.bootstrap(DRAW_COUNT),
    "`slopes`": SolverCase.check_slopes,
    "`means`, `pairs`": lambda case: (case.result.means("g"), case.result.pairs("g")),
    "`importance`": lambda case: case.result.importance(),
    "`shapley`": lambda case: case.result.shapley(),
    "`vif`": lambda case: case.result.vif(),
    "`influence`": lambda case: case.result.influence(),
    "`diagnose`": lambda case: case.result.diagnose(),
    "confidence intervals": lambda case: case.result.predict(case.data, interval="confidence"),
    "prediction intervals": lambda case: case.result.predict(case.data, interval="prediction"),
    "`cross_validate`": lambda case: fr.cross_validate(case.result, case.data, folds="h"),
    "`compare`, `update`": lambda case: fr.compare(case.result, case.result.update(". ~ . - g")),
    "`save`, `load`": SolverCase.check_save_and_load,
    "`to_statsmodels`": SolverCase.check_statsmodels,
    "the REPL": SolverCase.check_repl,
    "scikit-learn": SolverCase.check_sklearn,
}


def read_documented_column(solver):
    """Return {operation name: "yes" or a footnote key} from the table of the page."""
    lines = TABLE_PATTERN.search(PAGE_PATH.read_text())[0].splitlines()
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {row[0]: row[header.index(solver)] for row in rows}


def compute_capability_column(solver, directory):
    """Return, for each operation, "yes" or the footnote key of the error that it raises."""
    case, statuses = SolverCase(solver, directory), []
    for operation in OPERATIONS.values():
        try:
            with warnings.catch_warnings(action="ignore", category=fr.FormulaRegWarning):
                operation(case)
        except fr.FormulaRegError as error:
            footnote_keys = [
                key for key, pattern in ERROR_PATTERNS.items() if re.search(pattern, str(error))
            ]
            assert footnote_keys, f"The error matches none of ERROR_PATTERNS: {error}"
            statuses.append(footnote_keys[0])
        else:
            statuses.append("yes")
    return statuses


@pytest.mark.parametrize("solver", BUILT_IN_SOLVERS)
def test_documented_capability_table_matches_behavior(solver, tmp_path):
    statuses = zip(OPERATIONS, compute_capability_column(solver, tmp_path), strict=True)
    assert list(read_documented_column(solver).items()) == list(statuses)


@pytest.mark.parametrize("solver", BUILT_IN_SOLVERS)
def test_missing_result_attributes_raise_not_available_error(solver, tmp_path):
    result = SolverCase(solver, tmp_path).result
    result_classes = [getattr(fr, name) for name in fr.__all__ if name.endswith("Result")]
    public_names = {name for cls in result_classes for name in dir(cls) if not name.startswith("_")}
    for name in public_names:
        if not hasattr(result, name):
            with pytest.raises(fr.NotAvailableError):
                getattr(result, name)


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        columns = [
            compute_capability_column(solver, Path(directory)) for solver in BUILT_IN_SOLVERS
        ]
    separator_row = ["---", *[":-:"] * len(BUILT_IN_SOLVERS)]
    rows = [["", *BUILT_IN_SOLVERS], separator_row, *zip(OPERATIONS, *columns, strict=True)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    PAGE_PATH.write_text(TABLE_PATTERN.sub(table, PAGE_PATH.read_text(), count=1))
