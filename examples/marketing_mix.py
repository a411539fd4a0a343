"""A marketing-mix model: carry-over, diminishing returns, nonnegative effects and a forecast.

The data is simulated, so the estimates can be compared with the truth: TV has a decay of 0.7 and
an effect of 30, search has 0.2 and 15, and print has no effect.
"""

import numpy as np
import pandas as pd
from scipy import signal

import formulareg as fr

rng = np.random.default_rng(1)
weeks = pd.DataFrame({"week": pd.date_range("2022-01-03", periods=168, freq="7D")})
for channel in ("tv", "search", "print"):
    weeks[channel] = rng.gamma(2, 10, len(weeks)) * (rng.random(len(weeks)) < 0.4)
weeks["sales"] = (
    200
    + 20 * np.sin(2 * np.pi * weeks.week.dt.day_of_year / 365.25)
    + 30 * np.log1p(signal.lfilter([1], [1, -0.7], weeks.tv))
    + 15 * np.log1p(signal.lfilter([1], [1, -0.2], weeks.search))
    + rng.normal(0, 8, len(weeks))
)
past, plan = weeks[:156], weeks[156:].drop(columns="sales")


def fit_marketing_mix(tv_decay):
    """Fit the model in which adstock is the carry-over, and log1p the diminishing returns."""
    decays = {"tv": tv_decay, "search": 0.2, "print": 0.5}
    terms = [f"log1p(adstock({channel}, {decay}))" for channel, decay in decays.items()]
    formula = f"sales ~ {' + '.join(terms)} + fourier(week, 365.25, 1)"
    # With no penalty, this is least squares in which advertising cannot reduce sales.
    return fr.ridge(formula, past, time="week", alpha=0, bounds=dict.fromkeys(terms, (0, None)))


# With time set, each fold is predicted from the earlier weeks only.
fits = {decay: fit_marketing_mix(decay) for decay in (0.1, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9)}
scores = fr.cross_validate(fits, past, folds=5)
print(scores)
tv_decay = list(fits)[scores.mse.argmin()]
fit = fits[tv_decay]
print(fit.summary())

# The forecast starts from the adstock that the past advertising has left.
forecast = fit.forecast(plan, interval="prediction")
print(forecast)
forecast.plot().savefig("marketing_mix.png")
sales_without_tv = fit.forecast(plan.assign(tv=0))
print(f"Sales from the planned TV spending: {(forecast.fit - sales_without_tv.fit).sum():.0f}")
