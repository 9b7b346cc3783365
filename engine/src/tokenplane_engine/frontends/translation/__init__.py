"""Holds what the APIs that are translated into chat requests share."""
