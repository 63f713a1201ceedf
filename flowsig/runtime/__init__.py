"""What Flowsig's programs share that is not about services. None of it is public.

Start at `settings`, which declares every configuration key. `process` runs daemons, and `security`
holds certificates and TLS. `server`, `streams`, `http` and `ipc` make connections. `logs`,
`metrics` and `exporter` report, and `cli` and `terminal` serve the commands.
"""
