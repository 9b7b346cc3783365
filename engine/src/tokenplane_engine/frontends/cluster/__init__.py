"""Replicas of one engine on Ray. No module here imports Ray until `connection.connect` has prepared for it."""
