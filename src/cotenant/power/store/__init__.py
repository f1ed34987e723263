"""The warehouse side of power: recordings, training rows, models and the tenants' energy."""
