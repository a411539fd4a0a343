"""The data model of reports and charts, and its renderers for text, markup and matplotlib."""
