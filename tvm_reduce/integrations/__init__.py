"""Thin layers for other libraries, each imported only when its arrays are seen."""
