"""How values/identity/former_code.json was made. It prints one release's entry for one Python.

It was run under each of Python 3.10 to 3.13, with PYTHONPATH leading to 0.1.0 and to 0.2.0, each
once in a folder named site-packages and once in another.
"""

import importlib
import json

import charm_gpusched
from charm_gpusched.store.fingerprint import Hasher

names = [name for name in dir(charm_gpusched) if name.endswith("Error")]
names += "Context", "PlacementGroup", "Report", "Resources", "context", "requires"
found = [getattr(charm_gpusched, name) for name in names if hasattr(charm_gpusched, name)]

# These two are the function of a call of charm.pool's `submit`, and of one by joblib.
exec("def submit() -> None:\n    'Names a job.'", stock_pool := {})
found.append(stock_pool["submit"])
if hasattr(charm_gpusched, "register_joblib"):
    batch = importlib.import_module("charm_gpusched.api.joblib_backend")._RunBatch
    found += batch, batch.__init__, batch.__call__

entry = {}
for definition in found:
    hasher, neighbours = Hasher(follow_classes=True), set()
    encoding = hasher._encode(definition)
    while hasher._undigested:
        name, neighbour = hasher._undigested.pop()
        encode = hasher._class_body if isinstance(neighbour, type) else hasher._encode
        neighbours.add(hasher._encode(name) + encode(neighbour))
    if neighbours or not isinstance(definition, type):
        entry[definition.__qualname__] = [each.hex() for each in (encoding, *sorted(neighbours))]
print(json.dumps(entry))
