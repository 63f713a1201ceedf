"""Click's address translators: IPRewriter and its family.

Start with `base`, which takes a packet through any rewriter. `mappings` is the table of flows,
`patterns` says how a new flow is changed, and `elements` has the classes themselves.
"""
