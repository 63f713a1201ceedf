"""What the PMs of the catalogue are made of."""
