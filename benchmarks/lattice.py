"""Benchmarks of the lattice solver: its speed, and its held-out error on real data."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor

import formulareg as fr
from benchmarks.harness import is_selected, print_row, report_duration, time_call

# Each value is a response followed by its predictors. +x constrains the fit to increase in x, and
# -x to decrease. Both lists were fixed before any result was seen, and the solver's defaults were
# tuned on TUNING_DATASETS only.
TUNING_DATASETS = {
    "MASS::Boston": "medv +rm -lstat -crim -nox -ptratio dis tax age",
    "ISLR::Auto": "mpg -weight -horsepower -displacement +year acceleration",
    "ISLR::Wage": "logwage age +year education maritl jobclass health",
    "ISLR::Carseats": "Sales -Price +CompPrice +Advertising +Income Age ShelveLoc",
    "ggplot2::diamonds": "price +carat cut color clarity depth",
    "AER::HousePrices": "price +lotsize +bedrooms +bathrooms +stories +garage aircon prefer",
    "modeldata::concrete": "compressive_strength +cement +age -water +blast_furnace_slag fly_ash "
    "superplasticizer",
    "datasets::airquality": "Ozone +Temp -Wind +Solar.R",
    "Ecdat::Computers": "price +speed +hd +ram +screen -trend premium cd",
    "datasets::quakes": "stations +mag depth lat long",
}
VALIDATION_DATASETS = {
    "carData::Prestige": "prestige +education +income women",
    "AER::CASchools": "read +income -lunch -english -calworks expenditure",
    "mosaicData::SaratogaHouses": "price +livingArea +landValue +bathrooms +lotSize age waterfront",
    "carData::SLID": "wages +education age sex language",
    "MASS::cpus": "perf -syct +mmin +mmax +cach +chmax",
    "modeldata::ames": "Sale_Price +Gr_Liv_Area +Year_Built +Total_Bsmt_SF +Lot_Area +Garage_Cars "
    "Neighborhood",
}
FOLD_COUNT = 5


def load_dataset(dataset_name):
    """Return the shuffled complete rows, with response `y`, and the sign of each predictor."""
    response, *signed_predictors = (TUNING_DATASETS | VALIDATION_DATASETS)[dataset_name].split()
    signs = {
        predictor.lstrip("+-"): {"+": 1, "-": -1}.get(predictor[0], 0)
        for predictor in signed_predictors
    }
    data = fr.read(dataset_name)[[response, *signs]].dropna()
    factors = data.select_dtypes(exclude="number").columns
    data = data.astype(dict.fromkeys(factors, "category"))
    return data.sample(frac=1, random_state=0).rename(columns={response: "y"}), signs


def build_monotone_constraints(signs):
    return {
        predictor: "increasing" if sign > 0 else "decreasing"
        for predictor, sign in signs.items()
        if sign
    }


def predict_with_lattice(train, test, signs, **options):
    fit = fr.lattice("y ~ .", train, monotone=build_monotone_constraints(signs), **options)
    return fit.predict(test, unseen="average")


def predict_with_boosting(train, test, signs):
    model = HistGradientBoostingRegressor(monotonic_cst=signs, random_state=0)
    return model.fit(train[list(signs)], train.y).predict(test[list(signs)])


def compute_cv_mse(fit_and_predict, data, signs, **options):
    """Return the cross-validated mean squared error of `fit_and_predict`, pooled over all rows."""
    folds, ssr = np.arange(len(data)) % FOLD_COUNT, 0.0
    for fold in range(FOLD_COUNT):
        train, test = data[folds != fold], data[folds == fold]
        predictions = np.asarray(fit_and_predict(train, test, signs, **options))
        ssr += np.sum((test.y.to_numpy() - predictions) ** 2)
    return ssr / len(data)


def compare_with_boosting(dataset_name):
    """Print the CV errors of the lattice and of monotone boosting, both with default settings.

    The row is informational and has no threshold.
    """
    if is_selected(name := f"lattice's held-out error, {dataset_name}"):
        data, signs = load_dataset(dataset_name)
        lattice_mse, boosting_mse = (
            compute_cv_mse(fit_and_predict, data, signs)
            for fit_and_predict in (predict_with_lattice, predict_with_boosting)
        )
        ratio = f"{boosting_mse / lattice_mse:.2f}x"
        print_row(name, f"{lattice_mse:.4g}", "monotone boosting", f"{boosting_mse:.4g}", ratio)


def make_nonlinear_data(row_count, seed):
    rng = np.random.default_rng(seed)
    a, b, c, d = rng.uniform(size=(4, row_count))
    y = np.sqrt(a) * (1 + b**2) + np.sin(6 * c) - a * d + 0.3 * rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "a": a, "b": b, "c": c, "d": d})


def benchmark_default_fit(name, row_count):
    if is_selected(name):
        data = make_nonlinear_data(row_count, 0)
        monotone = build_monotone_constraints({"b": 1, "d": -1})
        report_duration(name, time_call(lambda: fr.lattice("y ~ .", data, monotone=monotone))[0])


def benchmark_diabetes(name):
    if is_selected(name):
        data = load_diabetes(as_frame=True, scaled=False).frame
        is_held_out = np.arange(len(data)) % 4 == 3
        monotone = build_monotone_constraints({"bmi": 1, "bp": 1, "s5": 1, "s3": -1})
        seconds, fit = time_call(
            lambda: fr.lattice("target ~ .", data[~is_held_out], monotone=monotone)
        )
        assert fit.score(data[is_held_out])["mse"] < 2950
        report_duration(name, seconds, limit_seconds=0.25)


def run():
    benchmark_diabetes("lattice with CV, diabetes")
    benchmark_default_fit("lattice with CV, 100,000 x 4", 100_000)
    for dataset_name in TUNING_DATASETS | VALIDATION_DATASETS:
        compare_with_boosting(dataset_name)
