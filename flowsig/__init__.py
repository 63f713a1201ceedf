"""Flowsig's libraries, which its daemons and tools are built from.

Programs use `client`, `lang` and `check`; see docs/python.md. To read the code, start with
`nslp.model`, the route that everything else is about. docs/architecture.md has the whole tree.
"""

__version__ = "0.1.0"
