"""The lasso on wavelets recovers a signal with jumps that a polynomial misses."""

import numpy as np
from matplotlib.figure import Figure

import formulareg as fr

rng = np.random.default_rng(0)
x = rng.uniform(0, 1, 2000)
signal = np.array([0, 3, -1, 2, 0.5])[np.searchsorted([0.2, 0.35, 0.6, 0.8], x)]
data = {"x": x, "y": signal + rng.normal(0, 0.5, len(x))}

fits = {
    "polynomial": fr.ols("y ~ poly(x, 10)", data),
    "wavelets": fr.lasso("y ~ wavelet(x, levels=8)", data),
}
mse_by_model = {name: np.mean((fit.fittedvalues - signal) ** 2) for name, fit in fits.items()}
figure = Figure(figsize=(10, 4), layout="constrained")
for (name, fit), ax in zip(fits.items(), figure.subplots(1, 2), strict=True):
    fit.plot("fit", ax=ax)
    ax.set_title(name)
    print(f"{name}: mean squared error against the signal {mse_by_model[name]:.3f}")
figure.savefig("wavelets.png")
