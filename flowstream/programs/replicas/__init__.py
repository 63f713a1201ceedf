"""Gets each packet to the replica that has its flow.

Start with `steering`, by which a stage's neighbours choose. `handover` is for a head or a tail.
"""
