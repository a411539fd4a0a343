"""Refitting of models, and the methods built on it: cross-validation and the bootstrap."""
