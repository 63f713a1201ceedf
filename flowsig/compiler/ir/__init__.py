"""The intermediate representation in which all packet code is written.

Start with `builder`, which writes `statements`. Those work on `values`, which have the `types` that
programs share with user space.
"""
