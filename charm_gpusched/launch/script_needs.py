"""Reads from a program's code how much of its start may be left out or done early.

In doubt, the answer is the one that makes the start slower.
"""

import ast

_HARMLESS = {"abort", "exit", "iwait", "myHost", "myPe", "numHosts", "numPes", "sleep", "wait"}
"""Methods of `charm` that run none of the user's code on another PE."""
_TELLS_PES_APART = {"CmiMyNode", "NETSTART"}
_CHOOSES_GPUS = {None, "devices", "exclude_devices", "gpu_policy", "spare_runners"}
"""Keywords of `configure`. None stands for `**`."""


def needs_every_pe(tree: ast.AST) -> bool:
    """Whether workers may run this code themselves, as chares or tasks, and so need the script."""
    nodes = list(ast.walk(tree))
    names = {"charm", "charm4py"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("charm4py"):
            names.update(alias.asname or alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            names.update(a.asname or a.name for a in node.names if a.name.startswith("charm4py"))
    harmless = set(map(_harmless_use, nodes))
    return "*" in names or any(
        (isinstance(node, ast.Name) and node.id in names and node not in harmless)
        or _concerns_workers(node)
        for node in nodes
    )


def may_choose_gpus(tree: ast.AST) -> bool:
    """Whether this code may keep the pool off a GPU that the launcher takes for the pool's."""
    nodes = list(ast.walk(tree))
    read = set(map(_key_that_is_read, nodes))
    for node in nodes:
        match node:
            case ast.Constant("CUDA_VISIBLE_DEVICES") if node not in read:
                return True
            case ast.keyword("CUDA_VISIBLE_DEVICES"):
                return True
            case ast.Call(ast.Name("configure") | ast.Attribute(attr="configure"), _, keywords):
                if any(keyword.arg in _CHOOSES_GPUS for keyword in keywords):
                    return True
    return False


def may_reload(tree: ast.AST) -> bool:
    """Whether this code may reload a module, which a runner started before that would not."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="reload") | ast.alias("reload"):
                return True
    return False


def _harmless_use(node: ast.AST) -> ast.AST | None:
    """The name `charm` in it, if it is one."""
    match node:
        case ast.Attribute(ast.Name("charm") as name, method) if method in _HARMLESS:
            return name
        case ast.Call(ast.Attribute(ast.Name("charm") as name, "start"), [_], []):
            return name
        case ast.Call(ast.Attribute(ast.Attribute(ast.Name("charm") as name, "pool")), _, keywords):
            return name if any(keyword.arg == "scheduler" for keyword in keywords) else None
    return None


def _concerns_workers(node: ast.AST) -> bool:
    match node:
        case ast.keyword("isolate") | ast.Attribute(ast.Name("signal"), "signal"):
            return True
        case ast.Constant(str(text)):
            return text == "isolate" or text in _TELLS_PES_APART
    return False


def _key_that_is_read(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Subscript(_, key, ast.Load()) | ast.Compare(key):
            return key
        case ast.Call(ast.Attribute(attr="get" | "getenv"), [key, *_]):
            return key
    return None
