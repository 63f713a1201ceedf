"""The signalling protocol (NSLP): the messages of every link, and their codec. It does no I/O.

Start with `model`, the route that all messages are about. `uni` is what operators ask, `nni` what
platforms say to each other, and `platform_api` what signald asks of flowstream.
"""
