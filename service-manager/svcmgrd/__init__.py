"""The Service Manager: the operator's command, with its prompt.

Start at `main`. `flowsig.lang` turns the input into steps, and `session` carries each out: through
`requester` for a plain request, and otherwise through `apply`, `folders`, `check`, `monitor` or
`why`. `directory` finds a service among the heads, and `output` prints the results.
"""
