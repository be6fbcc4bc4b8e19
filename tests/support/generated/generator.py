"""Writes random programs: a module, a script, and steps that change their state and make calls.

Tasks change only what is their own, such as their arguments, and caches. So however warm a runner
is, each must return what a plain call returns on a fresh copy of the caller.
"""

import random
import re
from typing import NamedTuple

WAYS = "map", "apply_async", "executor", "joblib"
_IMPORTS = """
import dataclasses, functools, threading
import numpy as np
import generated.faults
"""


class Program(NamedTuple):
    module: str
    module_text: str
    script: str
    steps: str
    """Statements for the script's namespace. They use `call(way, function, items)`."""


class Part(NamedTuple):
    """An expression or a statement, in which `@name` is a global of its home."""

    text: str
    in_module: bool
    caches: bool = False
    hides_cache: bool = False
    """True if it fills a `functools.cache`, whose entries Python does not show."""


def program(seed):
    return _Writer(seed).write()


class _Writer:
    def __init__(self, seed):
        self.random, self.seed, self.names = random.Random(seed), seed, 0
        self.module = f"lib_{seed}"
        self.texts = {True: _IMPORTS, False: f"{_IMPORTS}import {self.module}\n"}
        self.reads, self.changes, self.dicts = [], [], []
        self.in_module, self.used = True, []

    def write(self):
        features = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for self.in_module in True, False:
            self.add_number()
            self.add_dict()
            for feature in self.random.choices(features, k=self.random.randint(1, 5)):
                self.used = []
                feature()
        calls = [self.a_call() for _ in range(3)]
        steps = []
        for _ in range(7):
            for change in self.random.choices(self.changes, k=self.random.randint(0, 2)):
                steps.append(self.spell(change, "dotted").replace("NEW", self.number()))
            steps.append(f"call({self.random.choice(WAYS)!r}, {self.random.choice(calls)})")
        return Program(self.module, self.texts[True], self.texts[False], "\n".join(steps))

    def name(self, stem):
        self.names += 1
        return f"{stem}_{self.seed}_{self.names}"

    def number(self):
        return str(self.random.randrange(1000))

    def spell(self, part, way=None):
        """Write a part for the file at hand, reaching the module's globals in one of many ways."""
        if part.in_module == self.in_module:
            way = (
                way or self.random.choices(["", "globals()['NAME']", "eval('NAME')"], [30, 1, 1])[0]
            )
            way = "NAME" if way in ("", "dotted") else way
        elif way:
            way = f"{self.module}.NAME"
        else:
            ways = "M.NAME", "getattr(M, 'NAME')", "vars(M)['NAME']", "__import__('M').NAME"
            way = self.random.choices(ways, [20, 2, 1, 1])[0]
            way = re.sub(r"\bM\b", self.module, way)
        return re.sub(r"@(\w+)", lambda match: way.replace("NAME", match[1]), part.text)

    def some_read(self, may_cache=True):
        self.used.append(self.random.choice([r for r in self.reads if may_cache or not r.caches]))
        return self.spell(self.used[-1])

    def define(self, text, read, *changes, caches=False, hides_cache=False):
        self.texts[self.in_module] += f"{text}\n"
        caches |= any(each.caches for each in self.used)
        hides_cache |= any(each.hides_cache for each in self.used)
        self.reads.append(Part(read, self.in_module, caches, hides_cache))
        self.changes += [Part(change, self.in_module) for change in changes]
        if caches and not hides_cache:  # The caller may fill the cache too.
            self.changes.append(self.reads[-1])

    def add_number(self):
        name = self.name("RATE")
        self.define(f"{name} = {self.number()}", f"@{name}", f"@{name} = NEW", f"@{name} = -0.0")

    def add_dict(self):
        name = self.name("CONFIG")
        self.dicts.append(Part(f"@{name}", self.in_module))
        changes = f"@{name}['k'] = NEW", f"@{name} = {{'k': NEW}}", f"@{name} = dict(@{name})"
        self.define(f"{name} = {{'k': {self.number()}}}", f"@{name}['k']", *changes)

    def add_alias(self):
        name, cls, target = self.name("alias"), self.name("Holder"), self.random.choice(self.dicts)
        held = self.spell(target, "dotted")
        text, path = self.random.choice(
            [
                (f"{name} = [0, {{'d': {held}}}]", f"@{name}[1]['d']"),
                (f"class {name}:\n params = {held}", f"@{name}.params"),
                (f"def {name}(d={held}): return d", f"@{name}()"),
                (f"{name} = functools.partial(lambda d: d, {held})", f"@{name}()"),
                (
                    f"@dataclasses.dataclass(slots=True)\nclass {cls}:\n d: dict\n"
                    f"{name} = {cls}({held})",
                    f"@{name}.d",
                ),
            ]
        )
        self.dicts.append(Part(path, self.in_module))
        other = target.text if target.in_module == self.in_module else held
        read = f"({path}['k'], {path} is {other})"
        self.define(text, read, f"{path}['k'] = NEW")

    def add_import_by_name(self):
        if not self.in_module:
            name, target = self.name("imported"), self.random.choice(self.dicts)
            self.dicts.append(Part(f"@{name}", False))
            self.define(f"{name} = {self.spell(target, 'dotted')}", f"@{name}['k']")

    def add_array(self):
        name, view, size = self.name("DATA"), self.name("view"), self.random.choice([4, 5000])
        text = f"{name} = np.zeros({size})\n{view} = {name}[1:]\n{name}.setflags(write=False)"
        # These two overlap, or else are equal copies, and their whole array does not travel.
        one, other = f"{view}_a", f"{view}_b"
        text += f"\n{one} = np.arange({size})[1:]\n{other} = {one}[1::-1]\n{one} = {one}[1:]"
        read = f"float(@{name}.sum()), float(@{view}[0]), int(@{other}[0])"
        change = f"@{view}[0] = @{one}[0] = NEW; @{other} = @{one}[:2] if NEW % 2 else +@{other}"
        self.define(text, f"({read}, np.shares_memory(@{one}, @{other}))", change)

    def add_helper(self):
        name, other = self.name("helper"), self.name("other")
        text = f"def {name}(): return 1, {self.some_read()}\n"
        text += f"def {other}(): return 2, {self.some_read()}"
        self.define(text, f"@{name}()", f"@{name}, @{other} = @{other}, @{name}")

    def add_class(self):
        name = self.name("Net")
        decorator, parameter, use = self.random.choice(
            [
                ("", "self", "().value()"),
                ("@staticmethod", "", ".value()"),
                ("@classmethod", "cls", ".value()"),
                ("@property", "self", "().value"),
                ("@functools.cached_property", "self", "().value"),
            ]
        )
        text = f"class {name}:\n _size = 1\n {decorator}\n"
        text += f" def value({parameter}): return {name}._size, {self.some_read()}"
        changes = [f"@{name}._size = NEW", f"@{name}.extra = NEW"]
        changes.append(f"hasattr(@{name}, 'extra') and delattr(@{name}, 'extra')")
        changes += [] if decorator else [f"@{name}.value = lambda self: NEW"]
        self.define(text, f"(@{name}{use}, getattr(@{name}, 'extra', None))", *changes)

    def add_registry(self):
        base, first, late = self.name("Model"), self.name("First"), self.name("Late")
        text = (
            f"class {base}:\n registry = []\n"
            f" def __init_subclass__(cls, key): {base}.registry.append((key, cls))\n"
            f"class {first}({base}, key=0):\n def run(self): return {self.some_read()}"
        )
        read = f"[(key, cls().run()) for key, cls in @{base}.registry]"
        self.define(text, read, f"class {late}(@{base}, key=NEW): run = lambda self: NEW")

    def add_closure(self):
        make, get, put = self.name("make"), self.name("get"), self.name("put")
        text = (
            f"def {make}(n):\n def get(): return n, {self.some_read()}\n"
            f" def put(new):\n  nonlocal n\n  n = new\n return get, put\n{get}, {put} = {make}(0)"
        )
        self.define(text, f"@{get}()", f"@{put}(NEW)", f"@{get}, @{put} = @{make}(NEW)")

    def add_decorator(self):
        decorate, name = self.name("scaled"), self.name("decorated")
        wraps = self.random.choice(["", "@functools.wraps(f)"])
        text = (
            f"def {decorate}(f):\n {wraps}\n def wrapper(): return f(), {self.some_read()}\n"
            f" return wrapper\n@{decorate}\ndef {name}(): return {self.some_read()}"
        )
        self.define(text, f"@{name}()", f"@{name} = @{decorate}(@{name})")

    def add_functools_cache(self):
        name, inner, value = self.name("load"), self.name("_load"), self.some_read()
        text, read = self.random.choice(
            [
                (f"@functools.cache\ndef {name}(): return {value}", f"@{name}()"),
                (f"def {inner}(): return {value}\n{name} = functools.cache({inner})", f"@{name}()"),
                (
                    f"class {name}:\n @staticmethod\n @functools.lru_cache\n"
                    f" def get(): return {value}",
                    f"@{name}.get()",
                ),
            ]
        )
        self.define(text, read, caches=True, hides_cache=True)

    def add_lazy_getter(self):
        name, kept, value = self.name("getter"), self.name("model"), self.some_read()
        text, reset = self.random.choice(
            [
                (
                    f"{kept} = None\ndef {name}():\n global {kept}\n"
                    f" if {kept} is None: {kept} = [{value}]\n return {kept}",
                    f"@{kept} = None",
                ),
                (
                    f"{kept} = {{}}\ndef {name}(): return {kept}.setdefault(0, {value})",
                    f"@{kept}.clear()",
                ),
                (
                    f"def {name}(kept={{}}): return kept.setdefault(0, {value})",
                    f"@{name}.__defaults__[0].clear()",
                ),
                (
                    f"def {name}(): return vars({name}).setdefault('kept', {value})",
                    f"vars(@{name}).clear()",
                ),
                (
                    f"class {kept}: pass\ndef {name}():\n"
                    f" if not hasattr({kept}, 'it'): {kept}.it = {value}\n return {kept}.it",
                    f"hasattr(@{kept}, 'it') and delattr(@{kept}, 'it')",
                ),
            ]
        )
        self.define(text, f"@{name}()", reset, caches=True)

    def add_object_with_a_lock(self):
        if self.in_module:
            cls, name = self.name("Store"), self.name("store")
            text = f"class {cls}:\n def __init__(self): self.lock, self.n = threading.Lock(), 0\n"
            changes = [f"@{name}.n = NEW"] * (self.random.random() < 0.3)
            self.define(f"{text}{name} = {cls}()", f"@{name}.n", *changes)

    def a_call(self):
        """Define a task, and return the text of its function and its items."""
        name, reads = self.name("task"), ", ".join(self.some_read() for _ in range(3))
        plain_reads = ", ".join(self.some_read(may_cache=False) for _ in range(3))
        shared = self.spell(self.random.choice(self.dicts), "dotted")
        changing = (
            f"def {name}(d, x=0):\n d['k'] += 1\n return d['k'], x, {shared}['k'], {plain_reads}"
        )
        trainer = (
            f"class {name}:\n def __init__(self): self.steps = 0\n"
            f" def fit(self, n):\n  self.steps += n\n  return self.steps, {reads}"
        )
        importing = f"def {name}(x):\n import {self.module}\n return x, {reads}"
        text, call = self.random.choice(
            [
                (f"def {name}(x): return x, {reads}", f"{name}, [1, 2]"),
                (importing, f"{name}, [1, 2]"),
                ("", f"lambda x: (x, {reads}), [1, 2]"),
                (trainer, f"{name}().fit, [8, 8, 8]"),
                (trainer, f"lambda trainer: trainer.fit(8), [{name}()] * 2"),
                (trainer, f"lambda trainer: trainer.fit(8), [put({name}())] * 3"),
                (changing, f"{name}, [{shared}] * 3"),
                (changing, f"functools.partial({name}, {shared}), [1, 2, 3]"),
                (changing, f"functools.partial({name}, {{'k': 0}}), [1, 2, 3]"),
            ]
        )
        self.texts[False] += f"{text}\n"
        return call
