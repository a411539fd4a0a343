"""Save generalized mixed models, with their outputs.

Usage: python tests/saved/record_glmm.py OUTPUT_DIRECTORY. Run it once for each format version,
with the release that writes that format. The keys of `MODELS` are the names of the saved files.
"""

import runpy
from pathlib import Path

import numpy as np

import formulareg as fr

FEATURE_RECORDER = runpy.run_path(str(Path(__file__).with_name("record_features.py")))
make_training_data = FEATURE_RECORDER["make_training_data"]
MODELS = {
    "binomial": ("answer ~ z + (1 | firm)", "mixed", {"family": "binomial", "quadrature": 9}),
    "separated": ("sparse ~ z + g + (1 | firm)", "mixed", {"family": "poisson"}),
    "negative_binomial": (
        "count ~ z + (1 | g) + (1 | firm)",
        "mixed",
        {"family": "negative_binomial"},
    ),
    "gamma": ("amount ~ z + (z || firm)", "mixed", {"family": "gamma"}),
    "by": ("count ~ z + (1 | firm)", "mixed", {"family": "poisson", "by": "flag"}),
}


def compute_reference_outputs(fit, data):
    """Return the outputs that a loaded model must reproduce, by name, as JSON values."""
    outputs = FEATURE_RECORDER["compute_reference_outputs"](fit, data)
    model = fit[True] if isinstance(fit, fr.GroupedResult) else fit
    values = {
        "anova": model.anova(),
        "random_effects": np.concatenate(list(map(np.ravel, model.random_effects.values()))),
        "variance_components": model.variance_components.drop(columns="statistic"),
        "scale": model.scale,
        "icc": model.icc,
    }
    return outputs | {name: np.asarray(value, float).tolist() for name, value in values.items()}


if __name__ == "__main__":
    FEATURE_RECORDER["record_models"](MODELS, compute_reference_outputs)
