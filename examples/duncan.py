"""Outliers and influence in Duncan's data on occupational prestige. Needs the `datasets` extra.

The steps follow the analysis in Fox and Weisberg's An R Companion to Applied Regression.
"""

import formulareg as fr

occupations = fr.read("carData::Duncan")
fr.look(occupations, ["prestige", "income", "education"]).plot().savefig("scatterplot_matrix.png")

fit = fr.ols("prestige ~ income + education", occupations)
print(fit.summary())

# The minister has the largest studentized residual, but its Bonferroni p-value is not significant.
fit.plot("qq").savefig("qq.png")
print(fit.test_outliers().head(3))

# An observation is influential if it has both high leverage and a large residual.
influence = fit.influence()
print(influence.nlargest(3, "leverage"))
influential_labels = list(influence["cooks_d"].nlargest(2).index)
print(influence.loc[influential_labels])
fit.plot("leverage").savefig("leverage.png")
fit.plot("cooks").savefig("cooks_distance.png")

# The minister and the conductor act together: both decrease the coefficient of income, and
# increase that of education.
fit.plot("added_variable").savefig("added_variable.png")
print(fit.dfbetas.loc[influential_labels])

reduced_fit = fit.update(subset=occupations.index.drop(influential_labels))
print(fr.compare({"all": fit, "without the two": reduced_fit}, digits=3))
