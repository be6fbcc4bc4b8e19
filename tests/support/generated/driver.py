"""Runs generated programs in the namespace of its script, and writes down what each call gives.

    script.py FORM FIRST_SEED COUNT

With the form "serial" there is no pool: each item is a plain call in a forked copy of the process.
"""

import importlib
import json
import os
import sys
from pathlib import Path

from .generator import program


def main(namespace):
    form, first, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    programs = {seed: program(seed) for seed in range(first, first + count)}
    if form == "serial":
        for each in programs.values():
            Path(f"{each.module}.py").write_text(each.module_text)
        importlib.invalidate_caches()
        _run(form, programs, namespace, _call_in_forks, lambda value: value)
        return
    if form == "Charm4py":
        from charm4py import charm
    from charm_gpusched import pool, register_joblib

    def run():
        register_joblib()
        _run(form, programs, namespace, lambda *call: _call_pool(pool, *call), pool.put)

    if form == "plain":
        run()
    else:  # Half of the scripts are part of the top level, which runners repeat.
        for seed in list(programs)[::2]:
            exec(programs[seed].script, namespace)
            programs[seed] = programs[seed]._replace(script="")
        charm.start(lambda _: (run(), charm.exit()))


def _run(form, programs, namespace, call, put):
    outcomes = {}
    for seed, each in programs.items():
        own = outcomes[seed] = []
        namespace.update(put=put, call=lambda *arguments, own=own: own.append(call(*arguments)))
        exec(each.script, namespace)
        exec(each.steps, namespace)
        for name in [name for name in namespace if f"_{seed}_" in f"{name}_"]:
            del namespace[name]
        if form != "Charm4py":
            del sys.modules[each.module]
    Path(f"{form}.json").write_text(json.dumps(outcomes))


def _call_in_forks(_, function, items):
    results = []
    for item in items:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writer, repr(function(item)).encode())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader) as pipe:
            results.append(pipe.read())
        os.waitpid(child, 0)
    return results


def _call_pool(pool, way, function, items):
    """Return the results as text, or the text of the error."""
    import joblib

    try:
        if way == "map":
            results = pool.map(function, items)
        elif way == "apply_async":
            results = [each.get() for each in [pool.apply_async(function, [i]) for i in items]]
        elif way == "executor":
            with pool.executor() as executor:
                results = [each.result() for each in [executor.submit(function, i) for i in items]]
        else:
            parallel = joblib.Parallel(backend="charm_gpusched", n_jobs=-1)
            results = parallel(joblib.delayed(function)(item) for item in items)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return list(map(repr, results))
