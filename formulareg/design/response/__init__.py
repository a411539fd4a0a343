"""Typed responses: numbers, a two-level factor, or counts of successes and failures."""
