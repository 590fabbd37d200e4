"""Building ahead of time, into the store or into a bundle."""
