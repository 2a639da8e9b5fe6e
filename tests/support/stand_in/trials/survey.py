import json
import os

is_odd_one = os.environ["RANK"] == os.environ.get("OLD_TORCH_ON_RANK")
software = {"torch": "1.0" if is_odd_one else "2.0"}
report = {"device": "Stand-in V100", "memory_mib": 16384, "precision": "fp16", "software": software}
is_slow = os.environ.get("TEST_NODE", "none") in os.environ.get("SLOW_NODES", "")
rates = {"matmul_tflops": 30 if is_slow else 90, "link_gb_s": 100, "network_gb_s": None}
report |= {"context_mib": 500, "rates": rates}
print("[trials]", json.dumps({"event": "survey", **report}))
