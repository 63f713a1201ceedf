"""Reads service files (TOML) into requests. See docs/service-files.md.

Start at `reading`. `document` parses TOML with line numbers, and `shapes` checks it against the
declarations in `keys`. Then `routes` and `platforms` build an FPR, or `intents` a request to the
broker. `folders` reads many, under the name that `manifest` finds. `commands` declares plan, apply,
delete and export, and `writing` formats an export.
"""
