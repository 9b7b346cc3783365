"""The engine of a model that embeds texts or scores pairs. It has no cache, and an input needs only one step."""
