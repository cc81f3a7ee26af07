"""Lockstep's benchmarks. `python -m bench` lists them."""
