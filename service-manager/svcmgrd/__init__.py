"""The Service Manager: the operator's command, with its prompt.

Start at `main`. `flowsig.lang` turns the input into steps, and `session` carries each out: through
`requester` for a plain request, and otherwise through `apply`, `check`, `monitor` or `why`.
`output` prints the results.
"""
