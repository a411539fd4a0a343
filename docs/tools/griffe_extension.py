"""A Griffe extension that expands the placeholders of `formulareg.docstrings` for the site."""

import griffe

from formulareg.docstrings import expand_placeholders


class PlaceholderExtension(griffe.Extension):
    """Apply the import-time docstring expansion to the docstrings that Griffe reads statically."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Expand the docstring of `obj` in place."""
        if obj.docstring is not None:
            obj.docstring.value = expand_placeholders(obj.docstring.value)
