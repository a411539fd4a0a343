"""House prices in Ames (De Cock 2011): all predictors, imputation and predictions in dollars.

Needs the `datasets` extra.
"""

import formulareg as fr

# De Cock recommends excluding the five largest houses.
houses = fr.subset("openintro::ames", "area < 4000")
# With this seed, one test house is in a neighborhood that is absent from the training set.
train, test = fr.split(houses, seed=8)
formula = "log(price) ~ . - Order - PID"

print(fr.cross_validate(formula, train, ["ols", "ridge", "lasso"], folds=5, missing="impute"))

lasso = fr.lasso(formula, train, missing="impute")
print(lasso.predict(test, unseen="average", scale="original"))
print(lasso.score(test, unseen="average", scale="original"))
lasso.plot("fit", "area", scale="original").savefig("house_prices.png")
