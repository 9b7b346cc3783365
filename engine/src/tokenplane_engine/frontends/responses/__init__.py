"""Translates OpenAI's Responses API to and from chat completions. It keeps no state."""
