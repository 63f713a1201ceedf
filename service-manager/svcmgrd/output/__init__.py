"""Prints results, as text for people or as JSON for programs.

Start at `text` and `json`, which have the same two entry points for platforms' replies and show
commands. `broker`, `netpaas` and `plan` print the results of those commands.
"""
