"""Dummy coding, multicollinearity and variable importance. Needs the `datasets` extra."""

import formulareg as fr

credit = fr.read("ISLR::Credit").drop(columns="ID")

print(fr.ols('Balance ~ C(Ethnicity, ref="Caucasian")', credit).summary())

# Limit and Rating are nearly collinear, which inflates the variance of both coefficients.
full_fit = fr.ols("Balance ~ .", credit)
print(fr.table(full_fit.vif()))

reduced_fit = fr.ols("Balance ~ . - Limit", credit)
print(fr.compare({"both": full_fit, "without Limit": reduced_fit}))
print(fr.table(reduced_fit.importance()))
reduced_fit.plot("importance").savefig("importance.png")
