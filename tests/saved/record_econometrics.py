"""Save models with instruments, panel terms and errors for few clusters, with their outputs.

Usage: python tests/saved/record_econometrics.py OUTPUT_DIRECTORY. Run it once for each format
version, with the release that writes that format. The keys of `MODELS` are the names of the files.
"""

import runpy
from pathlib import Path

import numpy as np

import formulareg as fr

FEATURE_RECORDER = runpy.run_path(str(Path(__file__).with_name("record_features.py")))
make_training_data = FEATURE_RECORDER["make_training_data"]
PANEL = FEATURE_RECORDER["PANEL"]
MODELS = {
    "instruments": ("y ~ x | amount ~ z + w", "ols", {"cov_type": "HC1"}),
    "instruments_effects": ("y ~ 1 | g | h ~ x + z + w", "ols", {"cluster": "firm"}),
    "event_study": ("y ~ i(period, flag, ref=2) | unit + period", "ols", {}),
    "varying_slopes": ("y ~ x | g[z] + h", "ols", {}),
    "varying_slopes_poisson": ("count ~ x | g[[z]] + h", "glm", {"family": "poisson"}),
    "cr2": ("y ~ x + h", "ols", {"cov_type": "CR2", "cluster": "firm"}),
    "driscoll_kraay": ("y ~ x | unit", "ols", PANEL | {"cov_type": "DK", "maxlags": 1}),
    "bias_correction": ("event ~ z | g", "glm", {"family": "binomial", "bias_correction": True}),
    "adstock": ("y ~ log1p(adstock(amount, 0.5))", "ols", PANEL),
}


def compute_reference_outputs(fit, data):
    """Return the outputs that a loaded model must reproduce, by name, as JSON values."""
    outputs = FEATURE_RECORDER["compute_reference_outputs"](fit, data)
    if isinstance(fit, fr.IVResult):
        outputs["iv_tests"] = fit.iv_tests.to_numpy().tolist()
        outputs["first_stage"] = np.array([s.bse for s in fit.first_stage.values()]).tolist()
    return outputs


if __name__ == "__main__":
    FEATURE_RECORDER["record_models"](MODELS, compute_reference_outputs)
