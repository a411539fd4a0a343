"""Check residuals, test an interaction, and select a polynomial degree by cross-validation.

Runs on the simulated marketing data. For the Advertising data of *An Introduction to Statistical
Learning*, read that file and rename its columns.
"""

import formulareg as fr

data = fr.datasets.load("marketing")

# Start with main effects only, and check the residuals.
additive_fit = fr.ols("Sales ~ TV + Radio + Newspaper", data)
print(additive_fit.diagnose())
additive_fit.plot().savefig("additive_residuals.png")

# Does the effect of TV depend on the radio budget?
interaction_fit = fr.ols("Sales ~ TV * Radio + Newspaper", data)
print(fr.table(fr.anova(additive_fit, interaction_fit)))
print(fr.table(interaction_fit.slopes("TV", at={"Radio": [0, 20, 40]})))

# Which degree in TV has the lowest cross-validated error?
formulas_by_degree = {
    degree: f"Sales ~ poly(TV, {degree}) + Radio + TV:Radio" for degree in range(1, 9)
}
scores = fr.cross_validate(formulas_by_degree, data)
scores.plot().savefig("degrees.png")

best_fit = fr.ols(formulas_by_degree[scores["mse"].idxmin()], data)
print(best_fit.summary())
best_fit.plot("fit", "TV", by="Radio").savefig("curves.png")
