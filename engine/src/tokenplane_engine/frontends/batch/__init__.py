"""Runs batch jobs: a file of requests in OpenAI's format is answered into a file that a later run can resume."""
