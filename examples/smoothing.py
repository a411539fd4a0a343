"""Wage as a smooth function of age: the nonlinear lab of An Introduction to Statistical Learning.

Needs the `datasets` extra.
"""

from matplotlib.figure import Figure

import formulareg as fr

wage = fr.read("ISLR::Wage")

# Which polynomial degree do the data support?
print(fr.anova(*(fr.ols(f"wage ~ poly(age, {degree})", wage) for degree in range(1, 6))))

fits = {
    "quartic": fr.ols("wage ~ poly(age, 4)", wage),
    "steps": fr.ols("wage ~ cut(age, 4)", wage),
    "cubic spline": fr.ols("wage ~ bs(age, knots=c(25, 40, 60))", wage),
    "natural spline": fr.ols("wage ~ ns(age, df=4)", wage),
    "smoothing spline": fr.gam("wage ~ s(age, k=20)", wage),
    "local linear": fr.lwlr("wage ~ age", wage, span=0.5),
}
figure = Figure(figsize=(13, 7), layout="constrained")
for (title, fit), ax in zip(fits.items(), figure.subplots(2, 3).flat, strict=True):
    fit.plot("fit", ax=ax)
    ax.set_title(title)
figure.savefig("smoothers.png")
print(fr.cross_validate(fits, wage))

# Does the year matter, and is a linear term enough for it?
additive_fit = fr.gam("wage ~ s(age) + s(year, k=5) + education", wage)
print(additive_fit.summary())
no_year_fit = additive_fit.update(". ~ s(age) + education")
linear_year_fit = additive_fit.update(". ~ s(age) + education + year")
print(fr.anova(no_year_fit, linear_year_fit, additive_fit))
additive_fit.plot().savefig("smooths.png")
additive_fit.update(". ~ te(age, year) + education").plot().savefig("surface.png")

# The probability of a high wage. Nobody without a diploma has one (separation), so the additive
# model excludes those rows.
print(fr.glm("I(wage > 250) ~ poly(age, 4)", wage, "binomial").coef_table())
has_diploma = "education != '1. < HS Grad'"
high_wage_fit = fr.gam(
    "I(wage > 250) ~ year + s(age) + education", wage, "binomial", subset=has_diploma
)
print(high_wage_fit.summary())
high_wage_fit.plot("fit", "age", by="education").savefig("high_earners.png")

# Constrain the fit to be monotone increasing in year.
monotone_fit = fr.lattice("wage ~ age + year + education", wage, monotone={"year": "increasing"})
monotone_fit.plot().savefig("lattice.png")
