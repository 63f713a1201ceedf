"""Books capacity for a service in this domain, and has its head set it up.

Start with `bookings`. Each of its calls runs some `steps` under the booking's lock.
"""
