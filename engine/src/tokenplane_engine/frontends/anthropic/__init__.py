"""Translates Anthropic's Messages API to and from chat completions."""
