"""Monthly US unemployment (FRED, through ggplot2): trend, seasonality, lags and HAC errors.

Needs the `datasets` extra.
"""

import formulareg as fr

data = "ggplot2::economics"
seasonal_formula = "uempmed ~ date + fourier(date, 365.25, 2)"
lagged_formula = f"{seasonal_formula} + lag(uempmed) + lag(unemploy)"

fit = fr.ols(lagged_formula, data, time="date", cov_type="HAC")
print(fit.summary())
fit.plot("acf").savefig("unemployment.png")

# Each fold is tested on later months than it was fitted on.
formulas = {"seasonal": seasonal_formula, "lagged": lagged_formula}
print(fr.cross_validate(formulas, data, time="date", folds=5))

# With only lags of the response, the forecast is recursive: each prediction is the next lag.
autoregressive_fit = fit.update(f"{seasonal_formula} + lag(uempmed, c(1, 2))")
forecast = autoregressive_fit.forecast(12, interval="prediction")
print(forecast)
forecast.plot().savefig("forecast.png")
