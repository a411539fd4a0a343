"""Random regression problems: a solver, a formula, options and data with edge cases."""

import dataclasses
import os
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
from scipy import special

import formulareg as fr
from formulareg.families.registry import FAMILIES
from formulareg.solvers import get_setting_fields, load_solver_class

# (solver, settings) pairs, sampled uniformly, so a repeated entry is drawn more often. Add one for
# each new solver. New families and links of glm that have a likelihood are included automatically.
# The log-binomial model, whose optimum is often on the boundary, is in test_quasi_and_firth.py.
METHODS = [
    *[("ols", {})] * 6,
    *[
        ("glm", {"family": family_name, "link": link})
        for family_name, family_class in FAMILIES.items()
        for link in family_class.supported_links
        if family_class.has_likelihood and (family_name, link) != ("binomial", "log")
    ],
    *[("glm", {"family": "binomial"}), ("glm", {"family": "poisson"})] * 2,
    ("glm", {"family": "binomial", "firth": True}),
    ("glm", {"family": "quasibinomial"}),
    ("glm", {"family": "quasipoisson"}),
    ("glm", {"family": "tweedie", "power": 1.6}),
    ("glm", {"family": "poisson", "zero_inflation": "~ x"}),
    ("glm", {"family": "negative_binomial", "zero_inflation": "~ 1"}),
    ("glm", {"family": "poisson", "hurdle": "~ ."}),
    ("glm", {"family": "negative_binomial", "hurdle": "~ z + period"}),
    ("gam", {}),
    ("gam", {"family": "poisson"}),
    ("gam", {"family": "binomial"}),
    ("mixed", {}),
    ("mixed", {"reml": False}),
    *[
        ("mixed", {"family": name})
        for name in ("binomial", "poisson", "negative_binomial", "gamma")
    ],
    ("ridge", {"alphas": [1, 0.1, 0.01], "folds": "fold"}),
    ("ridge", {"alpha": 0.05, "family": "poisson"}),
    ("lasso", {"alphas": [0.3, 0.1, 0.01], "folds": "fold"}),
    ("lasso", {"alpha": 0.02, "family": "binomial"}),
    ("lasso", {"alpha": 0.05, "grouped": True}),
    ("stagewise", {"steps": 15, "step": 0.05}),
    ("pcr", {"components": 2}),
    ("pcr", {"folds": "fold"}),
    ("pls", {"components": 2}),
    ("pls", {"folds": "fold"}),
    ("stepwise", {}),
    ("stepwise", {"criterion": "cv", "folds": "fold"}),
    ("stepwise", {"family": "binomial"}),
    ("stepwise", {"family": "poisson", "direction": "forward"}),
    ("best_subset", {"criterion": "aic"}),
    ("lad", {"quantile": 0.3}),
    ("huber", {}),
    ("minimax", {}),
    ("gd", {}),
    ("grid", {}),
    ("lwlr", {"bandwidth": 1.5}),
    ("lattice", {"keypoints": 3, "smoothness": 0.1}),
]
MAIN_EFFECT_TERMS = [["x", "h"], ["x", "z", "h"]]
TERMS = [
    *MAIN_EFFECT_TERMS,
    ["x", "h", "x:h"],
    ["x", "z", "h", "I(z^2)"],
    ["x", "h", "poly(z, 2)"],
    ["x", "z", "h", "i(k, z, ref=1)"],
]
RANDOM_EFFECT_TERMS = ["(1 | g)", "(x | g)", "(x || g)", "(1 | g) + (1 | firm)", "(1 | g/period)"]
INSTRUMENT_PARTS = [*[""] * 3, "x2 ~ v1", "x2 + x3 ~ v1 + v2 + v3"]
COVARIANCES = [
    *[{}] * 4,
    *({"cov_type": name} for name in ("HC0", "HC1", "HC2", "HC3")),
    {"cluster": "firm"},
    {"cluster": "g"},
    {"cluster": ["firm", "period"]},
    {"cov_type": "HAC", "maxlags": 2, "time": "t", "panel": "g"},
    {"cov_type": "HAC", "maxlags": 3, "time": "day"},
    {"cov_type": "CR2", "cluster": "firm"},
    {"cov_type": "DK", "maxlags": 2, "time": "t"},
]
CATEGORICAL_FAMILIES = ("ordinal", "multinomial")


def has_zero_part(settings):
    return "zero_inflation" in settings or "hurdle" in settings


def has_equations(settings):
    return has_zero_part(settings) or settings.get("family") in CATEGORICAL_FAMILIES


@dataclass(frozen=True)
class Case:
    """The arguments of one call of `fr.fit`.

    Attributes
    ----------
    settings : dict
        Solver settings from `METHODS`.
    options : dict
        Further keyword arguments, such as `weights`, `missing` and `cov_type`.
    offset : str
        The offset term, or "".
    absorbed_effects : str
        The fixed-effects part of the formula, after `|`, or "".
    random_effects : str
        The random-effects terms, or "".
    instruments : str
        The instrument part of the formula, or "".
    """

    solver: str
    settings: dict
    terms: list
    data: pd.DataFrame = field(repr=False)
    options: dict = field(default_factory=dict)
    response: str = "y"
    offset: str = ""
    absorbed_effects: str = ""
    random_effects: str = ""
    instruments: str = ""

    @property
    def family(self):
        return self.settings.get("family", "gaussian")

    @property
    def formula(self):
        rhs = " + ".join(filter(None, [*self.terms, self.offset, self.random_effects])) or "1"
        parts = f"{self.response} ~ {rhs}", self.absorbed_effects, self.instruments
        return " | ".join(filter(None, parts))

    def has_setting(self, name):
        return name in get_setting_fields(load_solver_class(self.solver))

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_options(self, **options):
        """Return a copy with `options` merged in. A value of None removes that option."""
        merged_options = {
            name: value for name, value in (self.options | options).items() if value is not None
        }
        return self.replace(options=merged_options)

    def fit(self, data=None):
        data = self.data if data is None else data
        return fr.fit(self.formula, data, self.solver, **self.settings, **self.options)


def draw_case(rng, is_eligible):
    """Draw a `Case` for one of the `METHODS` for which `is_eligible(solver, settings)` is true."""
    methods = [method for method in METHODS if is_eligible(*method)]
    if only_solver := os.environ.get("EQUIVALENCE_SOLVER"):
        methods = [method for method in methods if method[0] == only_solver]
    if not methods:
        pytest.skip(f"The test does not apply to {only_solver}.")
    solver, settings = draw_choice(rng, methods)
    is_nonparametric = solver in ("lwlr", "lattice")
    terms = (
        ["x", "z"]
        if solver == "grid"
        else draw_choice(rng, MAIN_EFFECT_TERMS if is_nonparametric else TERMS)
    )
    if solver == "gam":
        terms = ["s(x, k=4)" if term == "x" and "x:h" not in terms else term for term in terms]
    is_bounded = settings.get("link") in ("identity", "sqrt", "inverse")
    data = make_data(rng, settings.get("family", "gaussian"), is_bounded)
    if has_zero_part(settings):
        data["y"] = (data.y + rng.poisson(3, len(data))) * (rng.random(len(data)) < 0.7)
    case = Case(solver, settings, terms, data)
    if solver == "ols":
        case = add_instruments(rng.spawn(1)[0], case)
    if solver == "mixed":
        case = case.replace(random_effects=draw_choice(rng, RANDOM_EFFECT_TERMS))
    if rng.random() < 0.3 and not is_bounded and case.family != "multinomial":
        case = case.replace(offset="offset(exposure)")
    if case.has_setting("cov_type"):
        case = case.with_options(**draw_choice(rng, COVARIANCES))
    if has_equations(settings) and case.options.get("cov_type") in ("HC2", "HC3", "CR2"):
        case = case.with_options(cov_type=None)
    case = case.with_options(weights=draw_choice(rng, [None, None, "w", "count"]))
    can_impute = solver != "grid"  # grid search allows at most three coefficients
    return case.with_options(
        missing=draw_choice(rng, [None, None, "impute"]) if can_impute else None
    )


def add_instruments(rng, case):
    """Return `case` with one of `INSTRUMENT_PARTS`, and with the columns that they use."""
    v1, v2, v3, noise = rng.normal(size=(4, len(case.data)))
    data = case.data.assign(v1=v1, v2=v2, v3=v3, x2=v1 + v2 + case.data.y + noise, x3=v3 - noise)
    return case.replace(data=data, instruments=draw_choice(rng, INSTRUMENT_PARTS))


def draw_choice(rng, choices):
    """Return a random element of `choices`, which unlike `rng.choice` may hold any objects."""
    return choices[rng.integers(len(choices))]


def make_data(rng, family, is_bounded):
    """Return an unbalanced panel of `g` by `t`, with a response `y` from `family`.

    Singletons, separation and missing values each occur at random. With `is_bounded` (the
    identity, sqrt and inverse links), the mean stays well above zero and there is no separation.
    """
    level_count = draw_choice(rng, [5, 8, 8, 36])
    data = pd.MultiIndex.from_product([range(level_count), range(30 if level_count < 30 else 18)])
    data = data.to_frame(index=False, name=["level", "t"]).sample(frac=0.85, random_state=rng)
    data = data.reset_index(drop=True)
    if rng.random() < 0.3:
        data.loc[:1, "level"] = [level_count, level_count + 1]
    row_count, level_codes = len(data), data.pop("level").to_numpy()
    data = data.assign(
        g=[f"g{code:02d}" for code in level_codes],
        h=rng.choice(list("uvw"), row_count),
        x=rng.normal(size=row_count) + np.sin(level_codes) / 2,
        z=rng.uniform(-1, 1, row_count),
        exposure=rng.uniform(-0.3, 0.3, row_count),
        w=rng.uniform(0.5, 3, row_count),
        count=rng.integers(1, 4, row_count),
        firm=rng.integers(0, 15, row_count),
        period=data.t // 3,
        day=rng.permutation(row_count * 5 // 4)[:row_count],
        fold=rng.permutation(row_count) % 3,
        site=rng.choice(list("AB"), row_count),
        k=rng.integers(0, 3, row_count),
    )
    signal = 0.5 * data.x - 0.4 * data.z + 0.4 * (data.h == "v") + np.cos(2 * level_codes) / 2
    data["y"] = draw_response(rng, family, signal / 4 + 1.5 if is_bounded else signal)
    if family not in ("gaussian", "gamma") and not is_bounded:
        is_separated = draw_choice(
            rng, [False, False, data.g == "g01", data.h == "w", data.g == "g00"]
        )
        data["y"] *= ~np.asarray(is_separated)
    if rng.random() < 0.4:
        data.loc[rng.choice(row_count, row_count // 12), "z"] = np.nan
    return data


def draw_response(rng, family, linear_predictor):
    """Draw a float response from `family` under its default link."""
    mean, row_count = np.exp(linear_predictor), len(linear_predictor)
    samplers = {
        "binomial": lambda: rng.binomial(1, special.expit(linear_predictor)),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(2, 0.5, row_count)),
        "gamma": lambda: mean * rng.gamma(5, 0.2, row_count),
        "gaussian": lambda: 4 + linear_predictor + rng.normal(size=row_count) * 0.6,
        **dict.fromkeys(
            CATEGORICAL_FAMILIES,
            lambda: np.digitize(linear_predictor + rng.logistic(size=row_count), [-1, 0, 1]),
        ),
    }
    samplers |= {
        "quasibinomial": lambda: rng.binomial(4, special.expit(linear_predictor)) / 4,
        "quasipoisson": samplers["negative_binomial"],
        "tweedie": lambda: rng.gamma(rng.poisson(2 * np.sqrt(mean)), np.sqrt(mean) / 2),
    }
    return 1.0 * samplers[family]()
