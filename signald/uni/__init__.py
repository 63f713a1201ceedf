"""The Service-UNI: the interface at which operators and brokers send requests to a platform.

A request passes `server.py` (the connection), `audit.py` (rate limit and audit log) and
`requests.py` (permissions and dispatch), in that order.
"""
