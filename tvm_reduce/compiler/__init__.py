"""From a kernel's description to a shared library. Only worker processes import this."""
