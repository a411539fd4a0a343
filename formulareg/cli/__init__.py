"""The command line and the REPL.

`main` defines the click commands, `repl` the interactive prompt, and `session` the execution of
REPL lines, whose handlers are in `commands`.
"""
