"""Builds engine folders, and says what they allow."""
