"""Save models that cover the transforms, contrasts and solvers, and record their outputs.

Usage: python tests/saved/record.py OUTPUT_DIRECTORY. Run it once for each format version, with the
release that writes that format. The keys of `MODELS` are the names of the saved files.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import formulareg as fr

ENV = {"knot": 4.5, "edges": (-1, 3, 7, 11), "hinge": lambda x, at: np.maximum(x - at, 0)}

TRANSFORMS = {
    "poly": "y ~ poly(x, 3) + poly(z, 2, raw=True) + poly(w, 2, scaled=True)",
    "poly_of_two": "y ~ poly(x, z, degree=2)",
    "scaling": "y ~ scale(x) + center(z) + standardize(w) + scale(x * z, center=1, scale=2)",
    "statistics": (
        "y ~ I((x - mean(x)) / sd(x)) + I(z > median(z)) + I(w / max(w) - min(z) * var(z))"
        " + I(x > quantile(x, 0.8)) + I(z^2 / np.std(z))"
    ),
    "cut": "y ~ cut(x, 3) + cut(z, c(-Inf, 0, Inf), labels=c('low', 'high'), right=FALSE)",
    "bs": "y ~ bs(x, df=5) + bs(z, knots=c(0), degree=2, Boundary.knots=c(-4, 4))",
    "ns": "y ~ ns(x, df=4) + ns(z, knots=c(-0.5, 0.5))",
    "cr": "y ~ 0 + cr(x, df=5) + cr(z, df=3, constraints='center')",
    "cc": "y ~ 0 + cc(x, df=5) + cc(z, df=3, constraints='center')",
    "rbf": "y ~ rbf(x, centers=4) + rbf(z, w, centers=3, width=2)",
    "wavelet": "y ~ wavelet(x, 2) + wavelet(z, 2, 'db2')",
    "arithmetic": (
        "log(y + 9) ~ sqrt(x) + cbind(z, z^2) + ifelse(w > 1, 'many', 'one') + offset(x / 9)"
    ),
    "env": "y ~ hinge(x, knot) + cut(x, edges)",
    "kinds": "y ~ day + flag + C(w) + I(day > '2024-02-15') + `unit price`",
}
CODINGS = {
    **{name.lower(): f"y ~ x * C(g, {name})" for name in ("Sum", "Helmert", "Diff")},
    "poly": "y ~ x * C(g, Poly, levels=['a', 'b', 'c', 'd'])",
    "treatment": "y ~ C(g, Treatment('c')) + relevel(h, 'v') + C(w, contr.SAS)",
    "levels": "y ~ C(g, levels=['d', 'b', 'a', 'c']) + C(h, Sum('u'))",
    "crossed": "y ~ x:z + (g + h + x)^2",
    "nested": "y ~ g / x + h:flag + z %in% h",
    "no_intercept": "y ~ 0 + h * g + poly(x, 2):h",
    "dot": "y ~ . - many - firm - day",
    "aliased": "y ~ x * z + poly(x, 2) + g + I(g == 'b')",
    "absorbed": "y ~ x + many + h",
    "absorbed_alone": "y ~ 0 + many + x",
}
INFERENCE_OPTIONS = {
    **{name.lower(): {"cov_type": name} for name in ("HC0", "HC1", "HC2", "HC3")},
    "hac": {"cov_type": "HAC", "maxlags": 3},
    "cluster": {"cluster": "firm"},
    "weighted": {"weights": "w"},
}
SOLVERS = {
    "ridge": ("ridge", {"alphas": [1, 0.1, 0.01]}),
    "lasso": ("lasso", {"alphas": [0.5, 0.1, 0.01], "rule": "1se", "penalty_weights": {"x": 0}}),
    "elastic_net": ("lasso", {"alpha": 0.5, "l1_ratio": 0.5}),
    "stagewise": ("stagewise", {"step": 0.1}),
    "lwlr": ("lwlr", {"bandwidth": {"x": 2, "z": 1}}),
    "loess": ("lwlr", {"span": 0.75, "degree": 2, "robust": True}),
    "neighbours": ("lwlr", {"neighbors": 30, "kernel": "uniform", "degree": 0}),
    "lattice": ("lattice", {"monotone": {"z": "decreasing"}, "keypoints": 4}),
    "lad": ("lad", {"quantile": 0.3}),
    "minimax": ("minimax", {}),
    "gd": ("gd", {"steps": 20}),
}
MODELS = {
    **{name: (formula, "ols", {}) for name, formula in (TRANSFORMS | CODINGS).items()},
    **{name: ("y ~ x * z + g", "ols", options) for name, options in INFERENCE_OPTIONS.items()},
    **{
        f"absorbed_{name}": ("y ~ x + many", "ols", INFERENCE_OPTIONS[name])
        for name in ("hc1", "cluster")
    },
    **{name: ("y ~ x + z + h", *method) for name, method in SOLVERS.items()},
    "grid": ("y ~ x + z", "grid", {}),
}


def make_training_data(row_count=120):
    """Return the training data. `RandomState` keeps them identical across NumPy versions."""
    rng = np.random.RandomState(1)
    x, z = rng.uniform(0, 10, row_count).round(2), rng.normal(size=row_count).round(2)
    codes = rng.permutation(row_count)
    columns = {
        "y": (1 + x / 2 + np.sin(x) - z + np.cos(codes % 4) + rng.normal(size=row_count)).round(2),
        "x": x,
        "z": z,
        "w": rng.randint(1, 4, row_count),
        "g": np.array(list("abcd"))[codes % 4],
        "h": np.array(list("uvw"))[codes % 3],
        "many": [f"m{code:02d}" for code in rng.permutation(row_count) % 36],
        "firm": rng.randint(0, 12, row_count),
        "flag": rng.uniform(size=row_count) < 0.5,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(codes, "D"),
        "unit price": rng.gamma(2, size=row_count).round(2),
    }
    return pd.DataFrame(columns)


def compute_reference_outputs(fit, new_data):
    """Return the outputs that a loaded model must reproduce, by name, as JSON values."""
    outputs = {"predictions": fit.predict(new_data), "nobs": fit.nobs, "ssr": fit.ssr}
    if hasattr(fit, "params"):
        outputs |= {"labels": fit.params.index, "params": fit.params}
        outputs["standardized_params"] = fit.standardized_params
    if hasattr(fit, "fvalue"):
        outputs |= {"bse": fit.bse, "conf_int": fit.conf_int(), "pvalues": fit.pvalues}
        outputs |= {"vif": fit.vif(), "anova": fit.anova(), "fvalue": fit.fvalue, "aic": fit.aic}
    if fit.method in ("ols", "lwlr"):
        outputs |= {
            interval: fit.predict(new_data, interval=interval)
            for interval in ("confidence", "prediction")
        }
    for name in ("alpha", "alpha_1se", "steps", "effective_df", "smoothness", "table", "cv"):
        if hasattr(fit, name):
            outputs[name] = getattr(fit, name)
    return {name: np.asarray(value).tolist() for name, value in outputs.items()}


if __name__ == "__main__":
    output_directory, data, outputs_by_model = Path(sys.argv[1]), make_training_data(), {}
    for name, (formula, solver, options) in MODELS.items():
        fit = fr.fit(formula, data, solver, env=ENV, **options)
        fit.save(output_directory / f"{name}.json")
        outputs_by_model[name] = compute_reference_outputs(fit, data[:4])
    lines = (
        json.dumps({"model": name, **outputs}) + "\n" for name, outputs in outputs_by_model.items()
    )
    (output_directory / "answers.jsonl").write_text("".join(lines))
