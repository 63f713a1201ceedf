"""What a platform does around its PMs: matches, redirects, anti-spoofing, TTL and MSS.

Start with `plan`, which turns an FPRO into what the data plane needs. `flowstream` compiles this
code for the kernel, and `flowsig.check` reasons about the very same.
"""
