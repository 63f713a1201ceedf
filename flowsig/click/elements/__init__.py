"""Click's elements, each written once in the IR. docs/elements.md lists them.

Start with `basic`, whose elements are the simplest, and `devices`, where packets come in and leave.
`ethernet`, `ip` and `rewriter` hold those that know protocols.
"""
