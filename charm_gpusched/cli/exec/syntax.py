"""Asks bash's grammar what a piece of shell does. Nothing here runs any of it."""

import enum
import functools
import itertools
import os
from collections.abc import Container, Iterator, Mapping

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

GPU_LIST = "CUDA_VISIBLE_DEVICES"
Functions = Mapping[str, str]
"""The body of each shell function, by its name."""

_BASH = Language(tree_sitter_bash.language())
_CHANGERS = {
    *("cd", "pushd", "popd", "set", "shopt", "shift", "alias", "unalias", "umask", "ulimit"),
    *("trap", "read", "readarray", "mapfile", "getopts", "hash", "deactivate", ":"),
    *("module", "ml", "exit", "return", "break", "continue"),
}
_CHANGERS_THAT_MAY_FAIL = {"let", "wait", "mkdir"}
"""`mkdir` changes no shell, but the lines after it count on its folder just as on a `cd`."""
_LOADERS = {"source", ".", "workon", "ml"}
_MANAGERS = {
    *("conda", "mamba", "micromamba", "module", "spack"),
    *("pyenv", "rbenv", "nvm", "sdk"),
}
_LOADING_VERBS = {"activate", "load", "add", "use", "shell", "env"}
_TESTS = {"test", "[", "true", "false", "which", "type", "grep"}
_WRAPPERS = {"builtin", "command", "time", "exec", "env", "nohup", "setsid", "nice", "sudo"}
_SUBSTITUTIONS = {"command_substitution", "process_substitution"}
_DEFINITIONS = {
    "variable_assignment",
    "declaration_command",
    "unset_command",
    "function_definition",
}
_WHOLE_STEPS = {"command", "function_definition", "subshell", "test_command", *_SUBSTITUTIONS}


class Effect(enum.Enum):
    WORK = "runs a program"
    LOAD = "sets up the environment of programs"
    CHANGE = "changes the shell in another way"
    TEST = "may fail without being an error"
    PRINT = "prints"


@functools.lru_cache(256)
def parse(text: str) -> Node:
    """Return the syntax tree. Each character takes one byte, so that offsets fit the text too."""
    return Parser(_BASH).parse(text.encode("ascii", "replace")).root_node


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def walk(node: Node, leaves: Container[str] = ()) -> Iterator[Node]:
    """Yield a tree's nodes in the order of the text, but none inside the types in `leaves`."""
    waiting = [node]
    while waiting:
        yield (node := waiting.pop())
        if node.type not in leaves:
            waiting += reversed(node.children)


@functools.lru_cache(256)
def nodes(text: str) -> list[Node]:
    return list(walk(parse(text)))


def steps(text: str) -> Iterator[Node]:
    """Yield the nodes that the shell itself carries out, as opposed to its children."""
    return walk(parse(text), _WHOLE_STEPS)


def words(command: Node) -> list[str]:
    """Return a simple command's program and arguments, without a leading `nohup` or the like."""
    parts = command.children_by_field_name("name") + command.children_by_field_name("argument")
    found = [text_of(part).strip("\"'\\") for part in parts]
    if found[:2] == ["command", "-v"]:
        return ["which", *found[2:]]
    if found[1:] and found[0] in _WRAPPERS:
        rest = (word for word in found if word not in _WRAPPERS and "=" not in word)
        found = list(itertools.dropwhile(lambda word: word.startswith("-"), rest))
    return [os.path.basename(found[0]), *found[1:]] if found else [":"]


def commands(text: str) -> list[list[str]]:
    """Return the words of every simple command in the text, however deeply it is nested."""
    return [words(node) for node in nodes(text) if node.type == "command"]


def variables_read(text: str) -> set[str]:
    """Return the names of the variables in the text, with the bare ones as in `${rates[i]}`."""
    found = (node for node in nodes(text) if node.type in ("variable_name", "subscript"))
    return {text_of(node.children[-2] if node.children else node) for node in found}


def assigned(node: Node) -> set[str]:
    """Return the names of the variables that a statement sets in the shell that runs it."""
    setters = "variable_assignment", "for_statement"
    found = [step for step in walk(node, _WHOLE_STEPS) if step.type in setters]
    for each in walk(node, _SUBSTITUTIONS):
        if each.type == "postfix_expression" or any(part.type == ":=" for part in each.children):
            found.append(each)
    return {text_of(step.named_children[0]).partition("[")[0] for step in found}


def without_comments(text: str) -> str:
    """Replace comments by spaces."""
    characters = list(text)
    for node in nodes(text) if "#" in text else ():
        if node.type == "comment":
            characters[node.start_byte : node.end_byte] = " " * (node.end_byte - node.start_byte)
    return "".join(characters)


def functions_in(text: str) -> Functions:
    definitions = (node for node in steps(text) if node.type == "function_definition")
    return {
        text_of(name): text[name.end_byte : node.end_byte].lstrip(" ()\n")
        for node in definitions
        for name in node.children_by_field_name("name")
    }


def effects(text: str, functions: Functions) -> list[Effect]:
    """Return what the text does, in order, also in the functions that it calls."""
    found: list[Effect] = []
    for node in steps(text):
        if node.type == "command":
            found += effects_of_command(node, functions)
        elif node.type == "export":
            found.append(Effect.LOAD)
        elif node.type in _DEFINITIONS:
            found.append(Effect.CHANGE)
        elif node.type == "((":
            found += Effect.CHANGE, Effect.TEST
        elif node.type == "test_command":
            found.append(Effect.TEST)
        elif node.type == "subshell" or (writes_file(node) and Effect.PRINT in found):
            found.append(Effect.WORK)
    is_definition = parse(text).children[:1] and parse(text).children[0].type.startswith("function")
    if GPU_LIST in without_comments(text) and not is_definition:
        found.insert(0, Effect.WORK)  # It has no value until the line has been given its GPUs.
    return found


def effects_of_command(command: Node, functions: Functions) -> list[Effect]:
    name, verb, *rest = *words(command), ""
    if name in _MANAGERS and verb in _LOADING_VERBS:
        # Of the commands `conda env ...` and `spack env ...`, only `spack env activate` is meant.
        return [Effect.LOAD if verb != "env" or rest[0] == "activate" else Effect.WORK]
    if name in _LOADERS or (name == "eval" and verb.startswith(("$(", "`"))):
        return [Effect.LOAD]
    if name in _CHANGERS or (name in _MANAGERS and verb in ("deactivate", "unload")):
        return [Effect.CHANGE]
    if name in _CHANGERS_THAT_MAY_FAIL:
        return [Effect.CHANGE, Effect.TEST]
    if name in functions:
        return effects(functions[name], {n: body for n, body in functions.items() if n != name})
    if name in ("echo", "printf"):
        return [Effect.CHANGE if verb == "-v" else Effect.PRINT]
    return [Effect.TEST if name in _TESTS else Effect.WORK]


def writes_file(node: Node) -> bool:
    operators = {child.type for child in node.children} if node.type == "file_redirect" else set()
    is_output = operators & {">", ">>", ">|", "&>", "&>>"}
    return bool(is_output) and not text_of(node.children[-1]).startswith("/dev/")


def sets_up(found: list[Effect]) -> bool:
    """Return True if these effects change the shell, and run no program."""
    return Effect.WORK not in found and (Effect.LOAD in found or Effect.CHANGE in found)


def instrumented(text: str) -> str:
    """Return the text with the calls that the helpers in command.bash need."""
    inserts: list[tuple[int, str]] = []
    for node in () if parse(text).has_error else nodes(text):
        if node.type == "variable_name" and node.text == b"BASH_SOURCE":
            inserts.append((node.start_byte, "_gpusched_"))
        for before, token in itertools.pairwise(node.children):
            if token.type == "&" and node.type != "binary_expression":
                inserts.append((token.end_byte, " _gpusched_jobs[$!]=$BASHPID;"))
            elif token.type in ("|", "|&") and node.type == "pipeline":
                inserts.append((_writer(before).start_byte, "{ _gpusched_writer $? && :; "))
                inserts.append((token.start_byte, "; } "))
    pieces: list[str] = []
    start = 0
    for offset, insert in sorted(inserts, key=lambda pair: pair[0]):
        pieces += text[start:offset], insert
        start = offset
    return "".join(pieces) + text[start:]


def _writer(node: Node) -> Node:
    """Return the command before a `|`. The grammar hangs a redirection on all of `a && b`."""
    while node.type in ("redirected_statement", "list", "pipeline", "negated_command"):
        node = node.named_children[0 if node.type == "redirected_statement" else -1]
    return node
