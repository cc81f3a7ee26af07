"""Starts or wraps the systems that Lockstep is compared with."""
