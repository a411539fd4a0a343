"""Builders of backend-independent `Chart` objects from a fitted model or a data source."""
