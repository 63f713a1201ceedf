"""The Service Broker: finds routes, places PMs, and deals with other providers.

Start with `intents`, which carries out what an operator sends through `api`. `planning` finds a
route, and `booking` reserves it in the `store` and has its head set it up. From then on `observing`
compares the books with the platforms' reports, and `reconciling` closes the difference. `providers`
does all that with other domains.
"""
