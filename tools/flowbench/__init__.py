"""Measures any device between two interfaces as a black box.

Start at `method`, the search for the loss-free rate. Each trial is run by `tester`, with the eBPF
of `programs` and the packets of `traffic`. `cycles` measures a PM with no network, and `report`
prints and plots.
"""
