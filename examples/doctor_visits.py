"""Poisson, negative binomial, hurdle and zero-inflated regression: visits to a doctor.

Needs the `datasets` extra.
"""

import formulareg as fr

data = fr.read("AER::NMES1988")
formula = "visits ~ hospital + health + chronic + gender + school + insurance"
zero_part = "~ hospital + chronic + insurance + school + gender"

poisson = fr.glm(formula, data, family="poisson")
print(poisson.diagnose())  # overdispersion and excess zeros

negative_binomial = poisson.update(family="negative_binomial")
fits = {
    "Poisson": poisson,
    "negative binomial": negative_binomial,
    "hurdle": negative_binomial.update(hurdle=zero_part),
    "zero-inflated": negative_binomial.update(zero_inflation=zero_part),
}
# A hurdle models a positive count and zero inflation a zero, so their zero parts differ in sign.
print(fr.compare(fits))
print(fr.cross_validate(fits, data))
print(fits["hurdle"].slopes())  # effects on the expected count, through both parts

poisson.plot("rootogram").savefig("doctor_visits_poisson.png")
fits["hurdle"].plot("rootogram").savefig("doctor_visits_hurdle.png")
