"""Cache allocation, and the device's life."""
