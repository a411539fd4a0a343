"""Regression from R-style formulas.

>>> import formulareg as fr
>>> fit = fr.ols("Sales ~ TV * Radio + C(Ethnicity)", fr.datasets.load("marketing"))
>>> round(fit.rsquared, 2)
0.95
"""

from typing import TYPE_CHECKING

from formulareg.migration_hints import raise_missing_attribute

# Public names are imported lazily to keep the startup time of the command line low.
lazy import formulareg.charts as charts
lazy import formulareg.datasets as datasets
lazy from formulareg.api.comparison import anova, compare
lazy from formulareg.api.description import describe, head, table
lazy from formulareg.api.exploration import corr, count, look
lazy from formulareg.api.fitting import design_matrices, fit, load
lazy from formulareg.api.preparation import subset, transform
lazy from formulareg.api.regression import gam, glm, lattice, lwlr, mixed, ols
lazy from formulareg.api.selection import best_subset, stepwise
lazy from formulareg.api.shrinkage import lasso, ridge, stagewise
lazy from formulareg.api.validation import cross_validate, split
lazy from formulareg.data.loading import read, scan
lazy from formulareg.design.blocks import Block
lazy from formulareg.errors import (
    ConvergenceError,
    DataError,
    FormulaError,
    FormulaRegError,
    FormulaRegWarning,
    MissingExtraError,
    NotAvailableError,
    SettingError,
)
lazy from formulareg.estimation.moments import Moments
lazy from formulareg.estimation.problem import Problem
lazy from formulareg.estimation.solution import Linear, Solution
lazy from formulareg.reporting.render.report import Report
lazy from formulareg.results.base import Result
lazy from formulareg.results.by_groups import GroupedResult
lazy from formulareg.results.gam import GAMResult
lazy from formulareg.results.glm import GLMResult
lazy from formulareg.results.linear import LinearResult
lazy from formulareg.results.mixed import GeneralizedMixedResult, MixedResult
lazy from formulareg.results.multi_equation import MultiEquationResult
lazy from formulareg.results.nonparametric import LatticeResult, LocalResult
lazy from formulareg.results.ols import OLSResult
lazy from formulareg.results.path_methods import DescentResult, PenalizedResult, StagewiseResult
lazy from formulareg.results.robust import RobustResult
lazy from formulareg.results.selection import SelectionResult
lazy from formulareg.results.two_stage import IVResult
lazy from formulareg.solvers.additive.gam import GAM
lazy from formulareg.solvers.glm import GLM
lazy from formulareg.solvers.gradient_descent import GD
lazy from formulareg.solvers.grid_search import Grid
lazy from formulareg.solvers.lattices.lattice import Lattice
lazy from formulareg.solvers.local.lwlr import LWLR
lazy from formulareg.solvers.mixed import Mixed
lazy from formulareg.solvers.ols import OLS
lazy from formulareg.solvers.robust.huber import Huber
lazy from formulareg.solvers.robust.lad import LAD
lazy from formulareg.solvers.robust.minimax import Minimax
lazy from formulareg.solvers.selection.best_subset import BestSubset
lazy from formulareg.solvers.selection.stepwise import Stepwise
lazy from formulareg.solvers.settings import Solver, setting
lazy from formulareg.solvers.shrinkage.lasso import Lasso
lazy from formulareg.solvers.shrinkage.pcr import PCR
lazy from formulareg.solvers.shrinkage.pls import PLS
lazy from formulareg.solvers.shrinkage.ridge import Ridge
lazy from formulareg.solvers.shrinkage.stagewise import Stagewise

__version__ = "0.3.0"
__all__ = [
    "GAM",
    "GD",
    "GLM",
    "LAD",
    "LWLR",
    "OLS",
    "PCR",
    "PLS",
    "BestSubset",
    "Block",
    "ConvergenceError",
    "DataError",
    "DescentResult",
    "FormulaError",
    "FormulaRegError",
    "FormulaRegWarning",
    "GAMResult",
    "GLMResult",
    "GeneralizedMixedResult",
    "Grid",
    "GroupedResult",
    "Huber",
    "IVResult",
    "Lasso",
    "Lattice",
    "LatticeResult",
    "Linear",
    "LinearResult",
    "LocalResult",
    "Minimax",
    "MissingExtraError",
    "Mixed",
    "MixedResult",
    "Moments",
    "MultiEquationResult",
    "NotAvailableError",
    "OLSResult",
    "PenalizedResult",
    "Problem",
    "Report",
    "Result",
    "Ridge",
    "RobustResult",
    "SelectionResult",
    "SettingError",
    "Solution",
    "Solver",
    "Stagewise",
    "StagewiseResult",
    "Stepwise",
    "anova",
    "best_subset",
    "charts",
    "compare",
    "corr",
    "count",
    "cross_validate",
    "datasets",
    "describe",
    "design_matrices",
    "fit",
    "gam",
    "glm",
    "head",
    "lasso",
    "lattice",
    "load",
    "look",
    "lwlr",
    "mixed",
    "ols",
    "read",
    "ridge",
    "scan",
    "setting",
    "split",
    "stagewise",
    "stepwise",
    "subset",
    "table",
    "transform",
]

# Hidden from type checkers, for which a module `__getattr__` makes any misspelled name valid.
if not TYPE_CHECKING:
    __getattr__ = raise_missing_attribute
