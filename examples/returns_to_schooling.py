"""Card's (1995) estimate of the returns to schooling. Needs the `datasets` extra.

Men who grew up near a four-year college stayed in school longer, so proximity is an instrument.
"""

import formulareg as fr

men = fr.read("wooldridge::card")
controls = "black + smsa + south"

# Least squares is biased if ability affects both schooling and wages.
ols = fr.ols(f"lwage ~ educ + exper + expersq + {controls}", men, cov_type="HC1")
iv = fr.ols(f"lwage ~ exper + expersq + {controls} | educ ~ nearc4", men, cov_type="HC1")
print(iv.summary())
print(iv.first_stage["educ"].coef_table().loc[["nearc4"]])

# Experience is age minus schooling minus 6, so it is endogenous too. Age is its instrument.
all_endogenous = iv.update(f". ~ {controls} | educ + exper + expersq ~ nearc4 + age + I(age^2)")
models = {"OLS": ols, "2SLS": iv, "2SLS, experience too": all_endogenous}
print(fr.compare(models, keep=["educ", "exper", "expersq"], digits=3))

# A second instrument makes the restrictions testable. A two-year college alone is a weak one.
print(iv.update(". ~ . | . ~ . + nearc2").iv_tests)
weak = iv.update(". ~ . | . ~ nearc2")
print(weak.conf_int().loc["educ"], weak.conf_int(method="anderson_rubin"), sep="\n")

iv.plot("coefficients", terms=["educ", "exper"]).savefig("coefficients.png")
