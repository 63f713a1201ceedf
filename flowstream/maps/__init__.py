"""The user-space side of the pinned maps that `programs.layout` declares.

Start with `pins`, which opens them all, and `upgrade`, which says which of them pass to another
layout. Each other module keeps a few maps in step: `classifier` the matches, `interfaces` the ways
out, `nics` the host's devices, and `pm_tables` the PMs' own tables.
"""
