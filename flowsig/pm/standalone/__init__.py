"""Runs one PM without a platform, for `clickc run`, `flowbench cycles` and the tests.

Start with `runner`. `context` is the Context that it gives the PM.
"""
