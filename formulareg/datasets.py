"""Built-in data sets: `formulareg.datasets.load("marketing")`."""

from formulareg.data.named_datasets import NAMES, load

__all__ = ["NAMES", "load"]
