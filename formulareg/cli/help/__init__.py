"""The REPL's `help`. `lookup` finds and formats a topic, and the other modules hold the text."""
