"""Turns the records that programs leave of packets into JSON: the packet log, and `observe`.

`rings` reads the records, and `packet_log` and `observers` say what each stands for.
"""
