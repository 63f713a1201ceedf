"""Regular expressions on payloads.

Read in the order of the work: `syntax` parses them, `dfa` makes one automaton of all, and `scan`
writes the code that runs it over a packet.
"""
