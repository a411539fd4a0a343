"""Ridge, lasso and stagewise paths on baseball salaries. Needs the `datasets` extra."""

import formulareg as fr

train, test = fr.split("ISLR::Hitters", test=0.25)
fits = {name: fr.fit("Salary ~ .", train, name) for name in ("ols", "ridge", "lasso", "stagewise")}
print(fr.compare(fits))

for name, fit in fits.items():
    print(f"{name}: held-out RMSE {fit.score(test)['rmse']:.0f}")
    if name != "ols":
        fit.plot("path").savefig(f"{name}_path.png")
fits["lasso"].plot("cv").savefig("lasso_cv.png")
