"""`plan`, `apply` and `confirm` for a folder of service files. See docs/folders.md.

Start at `commands`. `syncing` compares the folder with what runs, has all changes checked together,
and makes them. It notes what it finds in `entries`, which `output` prints.
"""
