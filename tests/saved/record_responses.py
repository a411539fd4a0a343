"""Save models of categories, excess zeros and quasi-likelihoods, with their outputs.

Usage: python tests/saved/record_responses.py OUTPUT_DIRECTORY. Run it once for each format version,
with the release that writes that format. The keys of `MODELS` are the names of the files.
"""

import runpy
from pathlib import Path

import formulareg as fr

FEATURE_RECORDER = runpy.run_path(str(Path(__file__).with_name("record_features.py")))
make_training_data = FEATURE_RECORDER["make_training_data"]
MODELS = {
    "ordinal": (
        "cut(count, [-1, 2, 5, 99]) ~ z + h",
        "glm",
        {"family": "ordinal", "link": "probit"},
    ),
    "multinomial": ("g ~ x + z", "glm", {"family": "multinomial", "cluster": "firm"}),
    "zero_inflated": ("sparse ~ z", "glm", {"family": "poisson", "zero_inflation": "~ log(w)"}),
    "hurdle": ("sparse ~ z + h", "glm", {"family": "negative_binomial", "hurdle": "~ x + h"}),
    "quasipoisson": ("count ~ z + h", "glm", {"family": "quasipoisson"}),
    "quasibinomial": ("event ~ z", "glm", {"family": "quasibinomial"}),
    "tweedie": ("sparse ~ z", "glm", {"family": "tweedie", "power": 1.5}),
    "firth": ("event ~ z + g", "glm", {"family": "binomial", "firth": True}),
}


def compute_reference_outputs(fit, data):
    """Return the outputs that a loaded model must reproduce, by name, as JSON values."""
    outputs = FEATURE_RECORDER["compute_reference_outputs"](fit, data)
    if isinstance(fit, fr.MultiEquationResult):
        outputs["score"] = fit.score(data).tolist()
    return outputs


if __name__ == "__main__":
    FEATURE_RECORDER["record_models"](MODELS, compute_reference_outputs)
