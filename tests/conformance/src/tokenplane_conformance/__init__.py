"""The conformance suite for Tokenplane backends, and the backend author's tools."""
