"""Entry point for `python -m formulareg`."""

from formulareg.cli.main import main

main()
