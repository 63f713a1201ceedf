"""Backups of the broker's store, which also carry it from SQLite to etcd.

Start with `commands`. `snapshot` is the file's format.
"""
