"""Regular expressions on payloads: read, made into one DFA, and run over a packet."""
