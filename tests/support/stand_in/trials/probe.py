import json
import os

is_odd_one = os.environ["RANK"] == os.environ.get("OLD_TORCH_ON_RANK")
software = {"torch": "1.0" if is_odd_one else "2.0"}
report = {"device": "Stand-in V100", "memory_mib": 16384, "precision": "fp16", "software": software}
print("[trials]", json.dumps({"event": "probe", **report}))
