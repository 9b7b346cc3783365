"""OpenAI's API as functions from JSON to JSON. The server and batch jobs both stand on it."""
