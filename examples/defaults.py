"""Logistic regression: who defaults on a credit card? Needs the `datasets` extra."""

import formulareg as fr

training, test = fr.split("ISLR::Default", seed=1)

# Students default more often, but balance is a confounder: they also owe more.
student_only_fit = fr.glm("default ~ student", training, family="binomial")
fit = student_only_fit.update(". ~ . + I(balance / 100)")
print(fr.compare(student_only_fit, fit))
print(fr.table(fit.coef_table(exponentiate=True)))  # odds ratios
print(fit.slopes())  # average marginal effects on the probability
print(fit.diagnose())
print(fit.score(test))
print(fit.confusion(test, threshold=0.2))

fit.plot().savefig("defaults.png")
fit.plot("roc", new=test).savefig("roc.png")
fit.plot("fit", "balance", by="student").savefig("probabilities.png")
