"""A checked attention call, and all that checks one: what the interface and the reference path share."""
