"""Timings of each public operation at a typical size, and with each dimension multiplied by 10.

There is no peer: the table shows which operations are slow and which scale poorly.
"""

import signal
import tempfile
import time
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

import formulareg as fr
from benchmarks.harness import is_selected, run_command
from benchmarks.shell import CLI_COMMAND
from formulareg.cli.session import Session
from formulareg.reporting.render import figures

# Each value is (row_count, column_count, level_count, group_count).
DATA_SIZES = {
    "usual": (7000, 9, 14, 140),
    "10x rows": (70_000, 9, 14, 140),
    "10x columns": (7000, 90, 14, 140),
    "10x levels": (7000, 9, 140, 140),
    "10x groups": (7000, 9, 14, 1400),
}
TIMEOUT_SECONDS = 8
WARM_UP_SIZE = 300, 5, 3, 30
DRAW_COUNT = 64  # of the default 1,000, in proportion to which the time grows
SOLVERS = (
    "ridge",
    "lasso",
    "stagewise",
    "pcr",
    "pls",
    "stepwise",
    "best_subset",
    "lad",
    "huber",
    "minimax",
    "gd",
)


class BenchmarkCase:
    """A data set of one size, with the operations that are timed on it.

    The predictors are skewed and correlated, `x3` has missing values, and the levels of `g` are
    very unbalanced. Each `firm` is observed in consecutive years. The data are also written to
    data.csv in `directory`.
    """

    def __init__(self, row_count, column_count, level_count, group_count, directory):
        rng = np.random.default_rng(7)
        x = np.exp(
            rng.normal(size=(row_count, column_count)) / 2 + rng.normal(size=(row_count, 1)) / 3
        )
        codes = (level_count * rng.uniform(size=row_count) ** 2).astype(int)
        mean = np.log(x[:, 0]) + x[:, 1:5] @ [0.4, -0.3, 0.2, 0.1] + np.sin(codes) / 2
        year, firm = np.divmod(np.arange(row_count), group_count)
        mean += rng.normal(size=group_count)[firm] / 3
        data = pd.DataFrame(x).add_prefix("x")
        self.rhs = " + ".join([*data.columns, "g"])
        self.formula, self.directory = f"y ~ {self.rhs}", directory
        self.data = data.assign(
            x3=data.x3.mask(rng.uniform(size=row_count) < 0.01),
            g=[f"level {code}" for code in codes],
            firm=firm,
            year=year,
            period=5 * year // (year.max() + 1),
            treated=1 * (firm % 3 == 0),
            spending=x[:, 0] + x[:, 1] + rng.normal(size=row_count),
            rating=np.digitize(mean + rng.logistic(size=row_count), [-1, 0, 1, 2]),
            t=np.arange(row_count),
            y=mean + rng.standard_t(5, row_count) / 2,
            event=mean + rng.logistic(size=row_count) > 1,
            visits=rng.poisson(np.exp(mean / 3) * rng.gamma(3, size=row_count)),
            claims=rng.poisson(np.exp(1 + mean / 3)) * (rng.uniform(size=row_count) < 0.7),
        )
        self.data.to_csv(directory / "data.csv", index=False)

    def fit(self, solver="ols", formula=None, **options):
        """Return a new fit, after rendering its summary so that the timing includes it."""
        result = fr.fit(formula or self.formula, self.data, solver, **options)
        return str(result.summary()) and result

    def fit_with_family(self, response, family, solver="glm", **options):
        return self.fit(solver, f"{response} ~ {self.rhs}", family=family, **options)

    def fit_model(self, name):
        """Return a new fit of one of `MODELS`, because a reused result would answer from its cache."""
        formula, options = MODELS[name]
        return fr.fit(formula.format(self.rhs), self.data, **options)

    def fit_ols(self):
        return self.fit_model("ols")

    def save_plot(self, plottable, *plot_args):
        with figures.render_offscreen():
            figures.save_figure(plottable.plot(*plot_args), self.directory / "plot.png")

    def save_and_load(self, fit):
        fit.save(self.directory / "model.json")
        return fr.load(self.directory / "model.json")

    @cached_property
    def session(self):
        (session := Session()).execute_line(f"use `{self.directory / 'data.csv'}`")
        return session

    def run_repl_lines(self, name, *lines):
        formula, options = MODELS[name]
        settings = " ".join(f"{key}={value!r}" for key, value in options.items() if key != "solver")
        lines = f"solver {options['solver']} {settings}", formula.format(self.rhs), *lines
        return [str(self.session.execute_line(line)) for line in lines]

    def run_cli(self, *args):
        return run_command(*CLI_COMMAND, *args, cwd=self.directory)

    def run_cli_fit(self, name, *args):
        formula, options = MODELS[name]
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        return self.run_cli("fit", formula.format(self.rhs), "data.csv", *flags, *args)


# Each value is a formula, with a field for all predictors, and the options of `fr.fit`.
MODELS = {
    "ols": ("y ~ {}", {"solver": "ols"}),
    "logistic": ("event ~ {}", {"solver": "glm", "family": "binomial"}),
    "instruments": ("y ~ {} - x0 - x1 | firm | spending ~ x0 + x1", {"solver": "ols"}),
    "mixed": ("y ~ {} + (x0 | firm)", {"solver": "mixed"}),
    "logistic mixed": ("event ~ {} + (1 | firm)", {"solver": "mixed", "family": "binomial"}),
    "ordinal": ("rating ~ {}", {"solver": "glm", "family": "ordinal"}),
    "multinomial": ("rating ~ {}", {"solver": "glm", "family": "multinomial"}),
    "zero-inflated": (
        "claims ~ {}",
        {"solver": "glm", "family": "poisson", "zero_inflation": "~ x0 + x1"},
    ),
}
# Each takes a `BenchmarkCase` and a new fit of one of `MODELS`.
MODEL_OPERATIONS = {
    "summary": lambda case, fit: str(fit.summary()),
    "predict": lambda case, fit: fit.predict(case.data, interval="confidence"),
    "anova": lambda case, fit: fit.anova(),
    "diagnose": lambda case, fit: fit.diagnose(),
    "slopes": lambda case, fit: fit.slopes("x2"),
    "means": lambda case, fit: fit.means("g"),
    "pairs": lambda case, fit: fit.pairs("g"),
    "importance": lambda case, fit: fit.importance(),
    "cross_validate": lambda case, fit: fr.cross_validate([fit], case.data),
    f"bootstrap, {DRAW_COUNT} draws": lambda case, fit: fit.bootstrap(DRAW_COUNT),
    "plot": BenchmarkCase.save_plot,
    "report": lambda case, fit: fit.report(case.directory / "report.html"),
    "save and load": BenchmarkCase.save_and_load,
}
OPERATIONS = {
    "read a CSV": lambda case: fr.read(case.directory / "data.csv"),
    "describe": lambda case: fr.describe(case.data),
    "corr": lambda case: fr.corr(case.data),
    "count": lambda case: fr.count(case.data, "g", "event"),
    "look": lambda case: case.save_plot(fr.look(case.data, "y", "x0", by="event")),
    "subset": lambda case: fr.subset(case.data, "x0 > 1"),
    "transform": lambda case: fr.transform(case.data, {"z": "scale(log(x0))"}),
    "split": lambda case: fr.split(case.data),
    "design_matrices": lambda case: fr.design_matrices(case.formula, case.data),
    "ols, HC3": lambda case: case.fit(cov_type="HC3"),
    "ols, HAC": lambda case: case.fit(cov_type="HAC", time="t"),
    "ols, fixed effects, clustered": lambda case: case.fit(
        formula=f"{case.formula} | firm", cluster="firm"
    ),
    "ols, imputed": lambda case: case.fit(missing="impute"),
    "ols, by": lambda case: case.fit(formula=f"{case.formula} - g", by="g"),
    "ols, interaction, HC1": lambda case: case.fit(
        formula=f"{case.formula} + g:(x0 + x1)", cov_type="HC1"
    ),
    "ols, CR2": lambda case: case.fit(cluster="firm", cov_type="CR2"),
    "ols, Driscoll-Kraay": lambda case: case.fit(cov_type="DK", time="year", panel="firm"),
    "ols, varying slopes": lambda case: case.fit(formula=f"{case.formula} | firm[year]"),
    "ols, event study": lambda case: case.fit(
        formula=f"{case.formula} + i(period, treated, ref=1) | firm + period", cluster="firm"
    ).test_pretrends(),
    "ols, adstock": lambda case: case.fit(
        formula=f"{case.formula} + adstock(spending, 0.5)", time="year", panel="firm"
    ),
    "wild bootstrap": lambda case: case.fit(cluster="firm").test("x2 = 0", method="wild"),
    "forecast": lambda case: case.fit(formula="y ~ lag(y, 1:3)", time="t").forecast(50),
    "logistic, by": lambda case: case.fit("glm", "event ~ x0 + x1", family="binomial", by="firm"),
    "logistic, fixed effects": lambda case: case.fit(
        "glm", f"event ~ {case.rhs} | firm", family="binomial", bias_correction=False
    ),
    "logistic, Firth": lambda case: case.fit_with_family("event", "binomial", firth=True),
    "logistic, profile intervals": lambda case: case.fit_model("logistic").conf_int(
        method="profile"
    ),
    "Tweedie": lambda case: case.fit_with_family("claims", "tweedie", power=1.5),
    "hurdle": lambda case: case.fit_with_family("claims", "negative_binomial", hurdle="~ ."),
    "negative binomial": lambda case: case.fit_with_family("visits", "negative_binomial"),
    "logistic lasso": lambda case: case.fit_with_family("event", "binomial", "lasso"),
    "logistic stepwise": lambda case: case.fit_with_family("event", "binomial", "stepwise"),
    "gam": lambda case: case.fit("gam", f"{case.formula} - x0 - x1 + s(x0) + s(x1)"),
    "gam, a curve for each level": lambda case: case.fit("gam", "y ~ g + s(x0, by=g)"),
    "gam, random intercepts": lambda case: case.fit("gam", 'y ~ s(x0) + s(g, bs="re")'),
    **{solver: lambda case, solver=solver: case.fit(solver) for solver in SOLVERS},
    "lwlr": lambda case: case.fit("lwlr", "y ~ x0 + x1"),
    "lattice": lambda case: case.fit("lattice", "y ~ x0 + x1 + g"),
    **{
        f"{model} {name}": lambda case, model=model, operation=operation: operation(
            case, case.fit_model(model)
        )
        for model in MODELS
        for name, operation in MODEL_OPERATIONS.items()
    },
    **{
        f"ols {name}": lambda case, name=name: getattr(case.fit_ols(), name)()
        for name in (
            "vif",
            "shapley",
            "influence",
            "test_outliers",
            "to_statsmodels",
        )
    },
    "ols estimate_boxcox": lambda case: fr.ols(f"exp(y) ~ {case.rhs}", case.data).estimate_boxcox(),
    "ols leave-one-out": lambda case: fr.cross_validate(case.formula, case.data, folds="loo"),
    "logistic influence": lambda case: case.fit_model("logistic").influence(),
    "logistic confusion": lambda case: case.fit_model("logistic").confusion(),
    "score": lambda case: case.fit_ols().score(case.data),
    "write_predictions": lambda case: case.fit_ols().write_predictions(
        case.directory / "data.csv", case.directory / "predictions.csv"
    ),
    "compare": lambda case: str(fr.compare(case.fit_ols(), case.fit(cov_type="HC1"))),
    **{
        f"plot {kind}": lambda case, kind=kind: case.save_plot(case.fit_ols(), kind)
        for kind in ("residuals", "coefficients", "partial", "leverage", "added_variable")
    },
    **{
        f"REPL: {model}, with anova and diagnose": lambda case, model=model: case.run_repl_lines(
            model, "anova", "diagnose"
        )
        for model in MODELS
    },
    "REPL: plot, cv": lambda case: case.run_repl_lines("ols", "plot", "cv"),
    **{
        f"command line: {model}": lambda case, model=model: case.run_cli_fit(model, "--save", "m")
        for model in MODELS
    },
    "command line: predict": lambda case: case.run_cli("predict", "m", "data.csv"),
}


class OperationTimeout(BaseException):
    """Not an `Exception`, so that no handler in the operation catches it."""


def raise_timeout(*_):
    raise OperationTimeout


def time_operation(operation, case):
    """Return the table cell for one call of `operation(case)`: its seconds, or a marker."""
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(TIMEOUT_SECONDS)
    start = time.perf_counter()
    try:
        operation(case)
    except fr.FormulaRegError:
        return "unsupported"
    except OperationTimeout:
        return f"over {TIMEOUT_SECONDS}"
    finally:
        signal.alarm(0)
    return f"{time.perf_counter() - start:.2f}"


def run():
    print(f"\n| seconds | {' | '.join(DATA_SIZES)} |\n|---|{'--:|' * len(DATA_SIZES)}")
    with tempfile.TemporaryDirectory() as directory:
        warm_up_case, *cases = (
            BenchmarkCase(*size, Path(tempfile.mkdtemp(dir=directory)))
            for size in (WARM_UP_SIZE, *DATA_SIZES.values())
        )
        for name in filter(is_selected, OPERATIONS):
            time_operation(OPERATIONS[name], warm_up_case)  # imports and compiles
            cells = [time_operation(OPERATIONS[name], case) for case in cases]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
