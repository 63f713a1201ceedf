"""Deep packet inspection: searches payloads as streams, without holding packets back.

Start with `search`, which the IDS uses, or `protocols`, which names a flow's application. Both run
the DFAs of `regex`, behind the `normaliser`.
"""
