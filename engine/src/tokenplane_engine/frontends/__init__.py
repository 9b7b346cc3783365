"""The ways in: the command line, the OpenAI API and its server, batch jobs and Ray."""
