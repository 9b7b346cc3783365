"""Batch jobs: a file of requests in OpenAI's batch format, answered into a file that a later run can resume."""
