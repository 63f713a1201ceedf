"""Finds out where the platforms differ from the broker's books.

Start with `conditions`, which judges one record. `observer` calls that whenever the store, the
`registry` of platforms or their `reports` change.
"""
