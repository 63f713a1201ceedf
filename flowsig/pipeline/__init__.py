"""What a platform does around its PMs. The data plane runs it, and `check` reasons about it."""
