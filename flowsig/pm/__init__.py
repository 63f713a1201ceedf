"""The interface of a PM (processing module), and the toolkit that PMs are built with.

Start with `module`: a PM is a `Module`, which writes its code into a `Context`. `packet` parses and
rewrites headers, `classify` matches rules, `conntrack` tracks connections, `dpi` searches payloads,
and `standalone` runs one PM without a platform.
"""
