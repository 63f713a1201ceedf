"""Works out, offline, what a service or a Click configuration does to packets.

This is the command around `flowsig.check`. Start at `run`. `subjects` decides what is checked
together, `options` is the command line, and `output` prints.
"""
