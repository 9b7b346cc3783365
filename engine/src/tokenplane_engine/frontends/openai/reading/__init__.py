"""Reads a reply as models really write it, piece by piece, into reasoning, content and tool calls."""
