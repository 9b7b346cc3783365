"""Implements OpenAI's API as functions from JSON to JSON. The server and batch jobs are both built on it."""
