"""Ordinal against multinomial regression: the satisfaction of 1,681 Copenhagen tenants.

Needs the `datasets` extra.
"""

import formulareg as fr

# Each row counts the tenants who gave one answer, and the levels run from lowest to highest.
formula = 'factor(Sat, levels=["Low", "Medium", "High"]) ~ Infl + Type + Cont'
ordinal = fr.glm(formula, "MASS::housing", family="ordinal", freq_weights="Freq")

print(ordinal.summary(exponentiate=True))
print(ordinal.anova(type=2))
print(ordinal.means("Infl"))  # the probability of each answer, by influence on the management
print(ordinal.diagnose())  # includes the test of proportional odds

# The multinomial model does not assume proportional odds, and has twice as many slopes.
fits = {"ordinal": ordinal, "multinomial": ordinal.update(family="multinomial")}
print(fr.compare(fits))

ordinal.plot("fit", "Infl").savefig("housing_satisfaction.png")
