"""The families of encoders, in which each token sees the whole text. They embed texts, or score pairs of them."""
