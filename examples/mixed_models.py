"""Mixed models: repeated measures of reaction time, and a split-plot trial of oats.

Needs the `datasets` extra.
"""

import formulareg as fr

intercepts = fr.mixed("Reaction ~ Days + (1 | Subject)", "lme4::sleepstudy")
print(intercepts.diagnose())  # the slope varies among subjects

sleep = intercepts.update("Reaction ~ Days + (Days | Subject)")
print(sleep.summary())
print(fr.table(fr.anova(intercepts, sleep)))
# Subject 308 was observed. Subject 999 is new, so its interval is wider.
print(fr.table(sleep.predict({"Days": [5, 5], "Subject": [308, 999]}, interval="prediction")))
sleep.plot("fit").savefig("sleepstudy_fit.png")
sleep.plot("random_effects").savefig("sleepstudy_effects.png")

# Varieties are sown in the whole plots of each block, and nitrogen is applied to subplots.
oats = fr.mixed("Y ~ N * V + (1 | B/V)", "MASS::oats")
print(fr.table(oats.anova()))
print(fr.table(oats.variance_components))
print(fr.table(oats.pairs("N")))
oats.plot("means").savefig("oats_means.png")
