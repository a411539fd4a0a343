"""Interoperability with statsmodels: the export of fits, and adapters that follow its API."""
