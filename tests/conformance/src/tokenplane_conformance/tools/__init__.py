"""The backend author's tools."""
