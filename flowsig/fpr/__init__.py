"""Works with flow-processing routes (FPRs), whose classes are in `flowsig.nslp.model`.

Start with `share`, which cuts one platform's part out of a route. `validate` checks a route,
`actions` declares the kinds of action, `traffic` follows filters along it, and `describe` and
`draw` show it. Nothing here does I/O or knows a PM's type.
"""
