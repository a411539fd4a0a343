"""Did castle-doctrine laws raise homicide rates? An event study on Cheng and Hoekstra's data.

Needs the `datasets` extra.
"""

import formulareg as fr

states = fr.read("causaldata::castle")
states["adoption"] = states.year.where(states.post == 1).groupby(states.sid).transform("min")

# States adopted the law in different years. Under staggered adoption, two-way fixed effects use
# treated states as controls, so compare only the largest cohort with the states that never did.
states["treated"] = states.adoption == 2007
sample = states[states.treated | states.adoption.isna()]

# The reference is 2005, in case a law already had an effect during 2006.
fit = fr.ols("l_homicide ~ i(year, treated, ref=2005) | sid + year", sample, cluster="sid")
print(fit.summary())
print(fit.test_pretrends())
fit.plot("event_study").savefig("event_study.png")
