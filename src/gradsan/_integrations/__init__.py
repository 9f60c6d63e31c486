"""Thin adapters between a `Session` and the places where people train."""
