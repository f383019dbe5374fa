"""Seeded random problems, each compared with an independent float64 answer. Run `python -m fuzz`."""
