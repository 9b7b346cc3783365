"""Page-table resolution."""
