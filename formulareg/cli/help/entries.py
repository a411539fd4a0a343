"""The type of a help entry, and the lines with which its examples start."""

from typing import NamedTuple


class HelpEntry(NamedTuple):
    """An explanation, and REPL lines that demonstrate it in a new session."""

    description: str
    example: tuple[str, ...] = ()


DATA = ("use marketing",)
LINEAR_MODEL = (*DATA, "Sales ~ TV + Radio")
FACTOR_MODEL = (*DATA, "Sales ~ TV + Ethnicity")
INTERACTION_MODEL = (*DATA, "Sales ~ TV * Radio")
LOGISTIC_MODEL = (*DATA, "high = Sales > 14", "high ~ TV + Radio, family=binomial")
ADDITIVE_MODEL = (*DATA, "Sales ~ s(TV) + Radio, solver=gam")
LASSO_MODEL = (*DATA, "Sales ~ ., solver=lasso")
TIME_SERIES_MODEL = ("use datasets::Nile", "time time", "value ~ lag(value)")
MIXED_MODEL = ("use lme4::sleepstudy", "Reaction ~ Days + (Days | Subject)")
ORDINAL_MODEL = ("use ordinal::wine", "rating ~ temp, family=ordinal")
INSTRUMENTED_MODEL = ("use wooldridge::mroz", "lwage ~ exper | educ ~ fatheduc + motheduc")
