"""A coefficient path that is computed on first use."""

from collections.abc import Callable
from dataclasses import fields

from formulareg.estimation.solution import CoefficientPath


class LazyCoefficientPath(CoefficientPath):
    """The path that `compute` returns, which is called when a field is first read.

    It is pickled and saved as a plain `CoefficientPath`. It has no `losses`.
    """

    _source: CoefficientPath | Callable[[], CoefficientPath]

    def __init__(self, compute: Callable[[], CoefficientPath]) -> None:
        self._source = compute

    def evaluate(self) -> CoefficientPath:
        """Return the computed path, and release the function and the data that it holds."""
        if callable(source := self._source):
            self._source = source = source()
        return source

    def __getattr__(self, name: str) -> object:
        if name not in self.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.evaluate(), name)

    def __reduce__(self) -> tuple[type[CoefficientPath], tuple[object, ...]]:
        return CoefficientPath, tuple(getattr(self, field.name) for field in fields(self))
