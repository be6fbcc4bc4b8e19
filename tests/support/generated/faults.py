"""Plants the fault that the variable FAULT names, in each process that runs generated code."""

import os

from charm_gpusched.caller_state import carrying
from charm_gpusched.caller_state.globals import finding, groups, placing
from charm_gpusched.worker import execution

FAULTS = {
    "aliases are lost": (groups, "sharing", lambda picklers: [[each] for each in picklers]),
    "arguments are never linked": (carrying.CallState, "_links", lambda *_: {}),
    "a whole namespace stays behind": (finding, "_whole", lambda _: ()),
    "caches are never cleared": (placing.RunnerGlobals, "_clear_caches", lambda *_: None),
    "a change renews only itself": (placing.RunnerGlobals, "_start_afresh", lambda _: None),
    "tasks share their function": (execution, "holds_nothing", lambda _: True),
}

if fault := os.environ.get("FAULT"):
    assert hasattr(*FAULTS[fault][:2])
    setattr(*FAULTS[fault])
