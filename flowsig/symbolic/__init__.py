"""The symbolic back end: runs IR on all packets at once. See docs/flowcheck.md."""
