"""Symbolic execution of the IR: it runs a PM's code on whole sets of packets at once.

Start with `machine`, the entry point, and then `run`, which has a method for each statement.
`context` makes a PM write its code for analysis. A value is a term (`terms`, `arithmetic`), and a
set of packets is a BDD (`bdd`, `conditions`). `memory` and `tables` model what the code reads and
writes. `concrete` runs the same code on a single packet. docs/flowcheck.md says what is assumed.
"""
