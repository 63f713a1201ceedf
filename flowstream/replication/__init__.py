"""Keeps the flow state of a stage's replicas in step. Start with `replicator`.

Packets leave notices of the rows that they change (`flowsig.pipeline.notices`). `sender` turns
those into records for the siblings, and `receiver` writes them there, and asks for whole copies.
"""
