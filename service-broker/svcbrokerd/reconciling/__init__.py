"""Closes the differences that `observing` finds, as a Kubernetes controller does.

Start with `reconciler`, which `loop` runs. `recovery` refills a lost store.
"""
