"""The handlers of the REPL commands, and the table in `registry` that lists them.

A handler takes the session state, the argument text and the output configuration, and returns a
`CommandOutcome`. It does not modify the state, and raises `SettingError` for invalid arguments.
"""
