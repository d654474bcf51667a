"""Serves a request trace through one attention layer."""
