"""Save models of the solvers, families and options that `record.py` omits, with their outputs.

Usage: python tests/saved/record_features.py OUTPUT_DIRECTORY. Run it once for each format version,
with the release that writes that format. The keys of `MODELS` are the names of the saved files.
"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

import formulareg as fr

BASE_RECORDER = runpy.run_path(str(Path(__file__).with_name("record.py")))
FAMILY_LINKS = {
    "binomial": ("event", ("logit", "probit", "cloglog")),
    "poisson": ("count", ("log", "identity", "sqrt")),
    "negative_binomial": ("count", ("log", "identity", "sqrt")),
    "gamma": ("amount", ("log", "inverse", "identity")),
    "gaussian": ("amount", ("identity", "log", "inverse")),
}
BINOMIAL, POISSON = {"family": "binomial"}, {"family": "poisson"}
PANEL = {"time": "period", "panel": "unit"}
MODELS = {
    **{
        f"glm_{family}_{link}": (f"{response} ~ z + h", "glm", {"family": family, "link": link})
        for family, (response, links) in FAMILY_LINKS.items()
        for link in links
    },
    "glm_cbind": ("cbind(count, w) ~ z + h", "glm", BINOMIAL),
    "glm_factor_response": ("answer ~ z + h", "glm", BINOMIAL),
    "glm_proportion": ("I(count / (count + w)) ~ z", "glm", BINOMIAL | {"weights": "count + w"}),
    "glm_offset": ("count ~ z + offset(log(w))", "glm", POISSON),
    "glm_hc3": ("count ~ z + h", "glm", POISSON | {"cov_type": "HC3"}),
    "glm_hac": ("count ~ z", "glm", POISSON | {"cov_type": "HAC", "maxlags": 2}),
    "glm_cluster": ("event ~ z", "glm", BINOMIAL | {"cluster": "firm"}),
    "glm_absorbed": ("amount ~ z + many", "glm", {"family": "gamma"}),
    "glm_separated": ("sparse ~ z + g", "glm", POISSON),
    "glm_effects": ("count ~ z | g + h", "glm", POISSON),
    "glm_effects_separated": ("sparse ~ z | g", "glm", POISSON | {"cluster": "firm"}),
    "gam": ("y ~ s(x) + s(z, k=5) + h", "gam", {}),
    "gam_by": ("y ~ h + s(x, by=h, k=5) + s(z, by=w, k=4)", "gam", {}),
    "gam_cyclic": ("y ~ s(x, bs='cc', period=10)", "gam", {}),
    "gam_tensor": ("y ~ te(x, z, k=4)", "gam", {}),
    "gam_shared_line": ("y ~ s(x, k=5) + te(x, z, k=3)", "gam", {}),
    "gam_random": ("y ~ s(x) + s(firm, bs='re')", "gam", {}),
    "gam_effects": ("y ~ s(x) | g", "gam", {}),
    "gam_binomial": ("event ~ s(z, k=4)", "gam", BINOMIAL),
    "gam_gamma": ("amount ~ s(x, k=5)", "gam", {"family": "gamma"}),
    "gam_negative_binomial": ("count ~ s(z, k=4)", "gam", {"family": "negative_binomial"}),
    "effects_one": ("y ~ x + z | g", "ols", {}),
    "effects_three": ("y ~ x + z | g + firm + h^w", "ols", {"weights": "w"}),
    "effects_redundant": ("y ~ x | unit + g^period", "ols", {}),
    "effects_singletons": ("y ~ x | rare", "ols", {"cov_type": "HC1"}),
    "effects_two_way": ("y ~ x + z | g", "ols", {"cluster": ["firm", "period"]}),
    "two_way": ("y ~ x + z", "ols", {"cluster": ["firm", "period"]}),
    "effects_ridge": ("y ~ x + z | g", "ridge", {"alphas": [1, 0.1]}),
    "effects_stepwise": ("y ~ x + z + w | g", "stepwise", {}),
    "stepwise": ("y ~ x + z + w + h", "stepwise", {"direction": "forward", "keep": ["w"]}),
    "stepwise_cv": ("y ~ x + z + w", "stepwise", {"criterion": "cv", "folds": 4}),
    "stepwise_poisson": ("count ~ x + z + h", "stepwise", POISSON),
    "best_subset": ("y ~ x + z + w + h", "best_subset", {"criterion": "aic"}),
    "huber": ("y ~ x + z + h", "huber", {"k": 2}),
    "lasso_grouped": ("y ~ x + z + h", "lasso", {"grouped": True, "alphas": [0.5, 0.1]}),
    "lasso_binomial": ("event ~ x + z + h", "lasso", BINOMIAL | {"alphas": [0.05, 0.01]}),
    "ridge_poisson": ("count ~ x + z", "ridge", POISSON | {"alpha": 0.1}),
    "ridge_bounds": ("y ~ x + z", "ridge", {"alpha": 0.1, "bounds": {"z": (0, 1)}}),
    "subset": ("y ~ x", "ols", {"subset": "z > -1"}),
    "freq_weights": ("y ~ x + h", "ols", {"freq_weights": "w"}),
    "impute": ("y ~ patchy + label", "ols", {"missing": "impute"}),
    "missing_functions": ("y ~ impute(patchy) + is.na(patchy) + addNA(label)", "ols", {}),
    "lump": ("y ~ lump(rare, 3) + interaction(h, flag)", "ols", {}),
    "dates": ("y ~ factor(month(day)) + fourier(day, 30, 1)", "ols", {}),
    "lags": ("y ~ lag(x) + lead(z) + diff(w)", "ols", PANEL),
    "lags_by_date": ("y ~ lag(y, 1:2)", "ols", {"time": "day"}),
    "lags_yyyymm": ("y ~ lag(x)", "ols", {"time": "yyyymm"}),
    "panel_hac": ("y ~ x", "ols", PANEL | {"cov_type": "HAC", "maxlags": 2}),
    "by": ("y ~ x + h", "ols", {"by": "g"}),
    "by_glm": ("count ~ z", "glm", POISSON | {"by": ["flag", "h"]}),
    "by_lasso": ("y ~ x + z", "lasso", {"by": "h", "alpha": 0.1}),
    "log_response": ("log(amount) ~ x + z", "ols", {}),
    "log_response_lad": ("log(amount) ~ x + z", "lad", {"quantile": 0.7}),
}


def make_training_data():
    """Return the data of `record.py` plus GLM responses, panel indices and incomplete columns."""
    data, rng = BASE_RECORDER["make_training_data"](), np.random.RandomState(2)
    row_index, mean = np.arange(len(data)), np.exp(1.5 - 0.2 * data.z)
    counts = rng.poisson(mean * rng.gamma(4, 0.25, len(data)))
    return data.assign(
        count=counts,
        sparse=counts * (data.g != "c"),
        event=1 * (counts > 4),
        answer=np.where(counts > 4, "yes", "no"),
        amount=(mean * rng.gamma(9, 1 / 9, len(data))).round(2),
        unit=data.groupby("g").cumcount() // 6 + 5 * data.g.factorize()[0],
        period=data.groupby("g").cumcount() % 6,
        yyyymm=(2000 + row_index // 12) * 100 + row_index % 12 + 1,
        rare=np.where(row_index < 114, data.g, row_index.astype(str)),
        patchy=data.x.mask(row_index % 7 == 0),
        label=data.h.mask(row_index % 11 == 0),
    )


def compute_reference_outputs(fit, data):
    """Return the outputs that a loaded model must reproduce, by name, as JSON values."""
    operations = {
        "predictions": lambda: fit.predict(data),
        "confidence": lambda: fit.predict(data, interval="confidence")[:8],
        "prediction": lambda: fit.predict(data, interval="prediction")[:8],
        "smooths": lambda: fit.smooths,
        "fixed_effects": lambda: np.concatenate(list(fit.fixed_effects.values())),
    }
    names = "nobs params bse pvalues df_resid rsquared aic deviance null_deviance theta alpha cv"
    operations |= {name: lambda name=name: getattr(fit, name) for name in names.split()}
    outputs = {}
    for name, operation in operations.items():
        try:
            outputs[name] = np.asarray(operation(), float).tolist()
        except AttributeError:  # the statistic is not defined for this solver
            continue
    return outputs


def record_models(models, compute_outputs):
    """Save each of `models`, and its outputs, in the directory that the command line names."""
    output_directory, data, lines = Path(sys.argv[1]), make_training_data(), []
    for name, (formula, solver, options) in models.items():
        fit = fr.fit(formula, data, solver, **options)
        fit.save(output_directory / f"{name}.json")
        lines.append(json.dumps({"model": name, **compute_outputs(fit, data)}) + "\n")
    (output_directory / "answers.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    record_models(MODELS, compute_reference_outputs)
