"""Programs that copy packets out: to a capture, to the packet log, and to observers."""
