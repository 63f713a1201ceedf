"""The code that records packets: for the packet log, and for observers."""
