"""Poisson regression with an exposure offset: damage to ships per month of service.

Needs the `datasets` extra.
"""

import formulareg as fr

formula = "incidents ~ type + C(year) + C(period) + offset(log(service))"
fit = fr.glm(formula, "MASS::ships", family="poisson", subset="service > 0")

print(fit.summary())
print(fr.table(fit.anova(type=2)))
print(fr.table(fit.coef_table(exponentiate=True)))  # rate ratios
print(fr.table(fit.means("type", at={"service": 1000})))  # incidents per 1,000 months
print(fit.diagnose())

fit.plot().savefig("ship_damage.png")
