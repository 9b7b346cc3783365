"""Reads a request's pictures, and cuts them into what a vision tower takes. Pillow is imported for the first one."""
