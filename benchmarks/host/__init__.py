"""The host's time for a step: the real engine and the real cuda plugin, over a driver that runs no kernel.

`comparison` makes a `model`, and starts a `worker` process on this checkout and another on an earlier commit. They take
turns at the `rows`. A worker loads the `driver`, and its `backend` tells that which results to hand back.
"""
