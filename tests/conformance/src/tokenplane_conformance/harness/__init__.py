"""What the tests are written with: checked buffers, pages, steps and tiny models."""
