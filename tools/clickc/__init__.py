"""Checks, runs and draws Click configurations.

Start at `main`. `running` passes frames through a configuration with no platform around it, and
`listing` prints graphs and the list of elements.
"""
