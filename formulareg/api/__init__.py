"""The public functions, which validate arguments and wrap fits in result objects."""
