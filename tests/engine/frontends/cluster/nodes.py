"""A cluster on this machine, as private as the product's own: a head with no CPU, and two nodes of two CPUs.

It prints how to join, and ends when its input does.
"""

import json
import os
import sys

from tokenplane_engine.frontends.cluster.connection import kept_private, local_node

with kept_private():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for resources in ({"CPU": 0}, {"CPU": 2, "TTNPU": 2}, {"CPU": 2}):
            cluster.add_node(**local_node(resources))
        switches = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        print(json.dumps({"address": cluster.address, "environment": switches}), flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
