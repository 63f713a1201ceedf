"""Compiles configurations in the language of the Click modular router to the IR.

Start with `router`, which has `language` parse a configuration, and makes its elements. `element`
is the base of the classes in `elements`. Each writes its code through a `context.ElementContext`,
and `codegen` puts the pieces in order. `middleboxes.click` makes a PM of all this.
"""
