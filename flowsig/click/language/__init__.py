"""The Click language: from a configuration's text to a flat graph. See docs/click.md.

Start with `flatten.read`. It has `parser` build a `tree` from the tokens of `scanner`, and then
expands compound elements and `variables`.
"""

from flowsig.click.language.flatten import FlatElement, Graph, read
from flowsig.click.language.scanner import ClickError, Where
from flowsig.click.language.tree import Edge, Port

__all__ = ["ClickError", "Edge", "FlatElement", "Graph", "Port", "Where", "read"]
