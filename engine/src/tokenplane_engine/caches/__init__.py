"""What sequences keep between steps: blocks of keys and values, and recurrent states."""
