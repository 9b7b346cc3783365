"""A test-only `ttnn`. The real library, on its mock device, judges every call; values and traces are made here."""
