"""Saving and loading of fitted models as versioned JSON.

`model_file` is the entry point, `fit_codec` and `value_codec` convert objects to plain data, and
`schema` defines the saved names.
"""
