"""Health checks of back ends and uplinks.

Start with `monitor`, which acts on the verdicts. `targets` says what may be checked and judges the
answers, `askers` sends the questions, and `relay` carries the tail's verdicts up the route.
"""
