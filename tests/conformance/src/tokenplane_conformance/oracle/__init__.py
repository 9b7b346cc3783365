"""What each kernel and model must give, in float64, and how far a declared precision may stray from it."""
