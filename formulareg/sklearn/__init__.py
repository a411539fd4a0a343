"""A scikit-learn regressor, classifier and transformer that are specified by a formula."""

from formulareg.errors import MissingExtraError

try:
    from formulareg.sklearn.classifier import FormulaClassifier
    from formulareg.sklearn.regressor import FormulaRegressor
    from formulareg.sklearn.transformer import FormulaTransformer
except ImportError:
    raise MissingExtraError.from_extra("formulareg.sklearn", "sklearn") from None

__all__ = ["FormulaClassifier", "FormulaRegressor", "FormulaTransformer"]
