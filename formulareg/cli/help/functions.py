"""The syntax and explanation of each formula function."""

# Each entry is (space-separated function names, example, description).
_FUNCTION_HELP_ENTRIES = [
    ("I", "I(x^2)", "An arithmetic expression as one term."),
    ("offset", "offset(log(n))", "An offset: a term whose coefficient is fixed at 1."),
    (
        "cbind",
        "cbind(x, z)",
        "Several columns as one term. As a binomial response, it is cbind(successes, failures).",
    ),
    ("c seq", "c(1, 2), seq(0, 1, by=0.25)", "A list of constants."),
    ("Q", 'Q("unit price")', "A column with any name, as is `unit price`."),
    (
        "log log2 log10 log1p",
        "log(x), log(x, base)",
        "A logarithm. scale=original back-transforms it.",
    ),
    (
        "exp expm1 sqrt cbrt square power",
        "sqrt(x), power(x, 3)",
        "An exponential, a power or a root.",
    ),
    ("abs sign", "abs(x)", "The absolute value, or the sign."),
    ("round floor ceil ceiling trunc", "round(x, digits=0)", "A rounded number."),
    (
        "sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh atan2 "
        "arcsin arccos arctan arcsinh arccosh arctanh arctan2",
        "sin(x)",
        "A trigonometric or hyperbolic function, in radians.",
    ),
    (
        "pmin pmax minimum maximum clip",
        "pmax(x, z, 0), clip(x, 0, 1)",
        "The elementwise maximum or minimum, or a value clipped to bounds.",
    ),
    (
        "ifelse where",
        'ifelse(x > 0, "up", "down")',
        "One of two values, by a condition. Text values give a factor.",
    ),
    ("as.numeric", "as.numeric(x)", "Text parsed as a number. It is never the code of a level."),
    (
        "mean sd var np.std np.var median quantile min max",
        "I(x - mean(x)), quantile(x, 0.9)",
        "A statistic of the training rows, reused in prediction. Takes na.rm=TRUE.",
    ),
    (
        "center scale standardize",
        "scale(x)",
        "Subtracts the training mean. scale also divides by the standard deviation.",
    ),
    (
        "poly",
        "poly(x, 3), poly(x, z, degree=2)",
        "Orthogonal polynomials. raw=TRUE gives raw powers, and scaled=TRUE those of the z-score.",
    ),
    ("bs ns", "bs(x, df=5), ns(x, knots=c(10, 20))", "R's B-splines and natural cubic splines."),
    ("cr cc", "cr(x, df=5)", 'Natural and cyclic cubic splines. Takes constraints="center".'),
    (
        "s",
        's(x, k=10), s(x, by=g), s(hour, bs="cc", period=24), s(g, bs="re")',
        "A penalized spline, or a random intercept. It selects the gam solver.",
    ),
    ("te", "te(x, z, k=5)", "A tensor product smooth. It selects the gam solver."),
    ("rbf", "rbf(x, z, centers=20)", "Gaussian radial basis functions. Takes width=."),
    (
        "wavelet",
        'wavelet(x, levels=5, family="haar")',
        "2^levels - 1 wavelets over the range of x.",
    ),
    (
        "cut",
        "cut(x, 4), cut(x, c(0, 30, 100))",
        "A factor of intervals. Takes right=, labels=, include.lowest=.",
    ),
    (
        "C factor as.factor ordered relevel",
        'C(g, ref="b"), C(g, Sum), factor(k, labels=c("low", "high"))',
        "A factor, with its reference level, its contrast, or the order and labels of its levels.",
    ),
    (
        "Treatment Sum Helmert Diff Poly contr.treatment contr.SAS contr.sum contr.helmert "
        "contr.sdif contr.diff contr.poly",
        'C(g, Sum), C(g, Treatment("b"))',
        "A contrast: the coding of a factor's levels as columns.",
    ),
    ("interaction", "interaction(g, h)", "One factor, with a level for each combination."),
    (
        "i",
        "i(year, treat, ref=2004), i(g, ref=c(1, 2))",
        "An indicator for each level but ref, optionally times a variable, as in R's fixest. "
        "The event_study plot shows their coefficients. Takes keep=.",
    ),
    ("lump", "lump(g, min=10)", "Pools rare levels, and new ones, into the level Other."),
    ("is.na", "is.na(x)", "Whether the value is missing. It keeps the row."),
    (
        "impute",
        "impute(x)",
        "Replaces missing values with the training median, or the most frequent level.",
    ),
    ("addNA", "addNA(g)", "Treats missing values as a level."),
    (
        "lag lead diff",
        "lag(x), lead(x, 2), diff(x, 12), lag(x, 1:3)",
        "The value some periods earlier or later, or the difference. Set time first.",
    ),
    (
        "adstock",
        "adstock(tv, 0.6)",
        "Carry-over: the value plus the decay times the previous adstock. Set time first.",
    ),
    (
        "as.Date year",
        "year(date)",
        "A date from text such as 2024-01-31, and its year as a number.",
    ),
    (
        "quarter month weekday hour",
        "month(date)",
        "A part of a date, as a factor in calendar order.",
    ),
    (
        "fourier",
        "fourier(date, 365.25, 2)",
        "Fourier terms: pairs of sines and cosines. The period of a date is in days.",
    ),
]
FUNCTION_HELP = {name: entry for names, *entry in _FUNCTION_HELP_ENTRIES for name in names.split()}
