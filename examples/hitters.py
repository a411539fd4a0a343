"""Subset selection and shrinkage on baseball salaries. Needs the `datasets` extra.

The analyses are those of the labs in chapter 6 of An Introduction to Statistical Learning
(James, Witten, Hastie and Tibshirani).
"""

import formulareg as fr

hitters, formula = fr.read("ISLR::Hitters"), "Salary ~ ."

best_subset_fit = fr.best_subset(formula, hitters)
print(fr.table(best_subset_fit.path))
print(best_subset_fit.refit().summary())
best_subset_fit.plot("path").savefig("subsets.png")

models = {
    "every term": fr.ols(formula, hitters),
    "best by BIC": best_subset_fit,
    "best by CV": best_subset_fit.update(criterion="cv"),
    "forward": fr.stepwise(formula, hitters, direction="forward"),
    "backward": fr.stepwise(formula, hitters, direction="backward"),
    "ridge": fr.ridge(formula, hitters),
    "lasso": fr.lasso(formula, hitters),
}
print(fr.compare(models))
# Each fold repeats the search or the tuning, so these errors have no selection bias.
print(fr.table(fr.cross_validate(models, hitters)))

# The bootstrap shows how much the selected terms vary from sample to sample.
bootstrap = models["lasso"].bootstrap(200)
print(fr.table(bootstrap))
figure = models["lasso"].plot("coefficients", standardized=True, bootstrap=bootstrap)
figure.savefig("selected.png")
