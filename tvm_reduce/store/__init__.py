"""Libraries on disk, the worker that builds them, tuning records and bundles."""
