"""Mixed-effects logistic regression: a disease in cattle herds, and a survey of verbal aggression.

Needs the `datasets` extra.
"""

import formulareg as fr

herds = fr.mixed(
    "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)",
    "lme4::cbpp",
    family="binomial",
)
print(herds.summary(exponentiate=True))
print(herds.diagnose())
print(fr.table(herds.means("period")))
herds.plot("random_effects").savefig("cbpp_effects.png")

# Each of 316 people answered each of 24 items, so their effects are crossed.
answers = fr.mixed(
    "r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item)", "lme4::VerbAgg", family="binomial"
)
print(answers.summary(exponentiate=True))
print(fr.table(fr.anova(answers.update(". ~ . - btype"), answers)))
answers.plot("fit", "Anger").savefig("verbagg_fit.png")
answers.plot("residuals").savefig("verbagg_residuals.png")
