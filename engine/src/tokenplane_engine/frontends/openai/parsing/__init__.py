"""Parses a streamed reply into reasoning, content and tool calls, and forgives the slips that models make."""
