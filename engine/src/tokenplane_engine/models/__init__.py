"""The model families, and the small description of a model that the rest of the engine works from."""
