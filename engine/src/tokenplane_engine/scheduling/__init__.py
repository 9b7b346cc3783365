"""Which tokens run next, and in which pages. Nothing here knows a device."""
