"""A route's or an intent's outline: what a service file says of it, without all that is derived."""
