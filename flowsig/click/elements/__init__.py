"""Click's elements, each written once in the IR. See docs/elements.md."""
