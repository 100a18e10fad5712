"""Describes all that a program, a plugin, a script or a config may rely on.

Run against a release, it prints that release's snapshot, such as 0.1.0.json.
"""

import argparse
import ast
import importlib
import inspect
import json
import textwrap
from importlib.metadata import distribution

import attrs

from xferkit import cli, hookspecs
from xferkit.registry import PluginInfo, Registry

MODULES = ("xferkit", "xferkit_conformance", "xferkit_plugins.uva", "xferkit_plugins.hf3fs")
SPECIAL_METHODS = {"__init__", "__enter__", "__exit__", "__len__", "__getitem__", "__setitem__"}


def surface():
    """A flat table, from the name of each promise to what is promised of it."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= _describe(f"{module.__name__}.{name}", getattr(module, name))
    found |= _describe("an item of xferkit.installed_plugins()", PluginInfo, made_by_users=False)
    for key, hook in hookspecs.HOOKS.items():
        # pluggy passes a plugin only the arguments that it takes, so new ones break nobody.
        arguments = list(inspect.signature(getattr(hookspecs, hook)).parameters)
        found[f"hook {hook}, selected by {key}"] = {"arguments": arguments}
    for name in cli.COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"xferkit.cli.{name.replace('-', '_')}").configure(parser)
        found |= _flags(f"command {name}", parser)
    registry = Registry({})
    found["config"] = _keys(type(registry.settings))
    for name in distribution("xferkit").entry_points.select(group="xferkit").names:
        found[f"plugin {name}"] = _keys(registry.options_class(name))
        found[f"plugin {name}"]["hooks"] = registry.keys(name)
    return found


def _describe(name, thing, made_by_users=True):
    if inspect.isroutine(thing):
        return {name: {"parameters": _parameters(thing)}}
    if not inspect.isclass(thing):
        return {name: {}}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("xferkit")]
    members = {member for base in ours for member in (*vars(base), *_assigned(base))}
    members = sorted(one for one in members if one[0] != "_" or one in SPECIAL_METHODS)
    found = {name: {}}
    if issubclass(thing, BaseException):
        found[name]["bases"] = [base.__name__ for base in thing.__mro__]
    if getattr(thing, "_is_protocol", False):
        # A plugin must have every member, so a new one would break it.
        members.remove("__init__")
        found[name]["demands"] = members
    elif made_by_users and not issubclass(thing, BaseException):
        found[name]["parameters"] = _parameters(thing)
    for member in members:
        value = getattr(thing, member, None)
        if member != "__init__" or issubclass(thing, BaseException):
            found |= _describe(f"{name}.{member}", value if inspect.isroutine(value) else None)
    return found


def _assigned(cls):
    """The attributes that the class's methods set on `self`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    return {
        node.attr
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    }


def _parameters(function):
    return [
        [one.name, one.kind.name, None if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def _flags(command, parser):
    found = {command: {"demands": []}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= _flags(f"{command} {name}", inner)
            continue
        names = action.option_strings or [action.dest]
        if action.required and action.nargs != "*":
            found[command]["demands"].append(names[0])
        for name in names:
            found[f"{command} {name}"] = {"values": action.nargs, "choices": action.choices or []}
    return found


def _keys(options):
    fields = attrs.fields(options)
    required = [field.name for field in fields if field.default is attrs.NOTHING]
    return {"keys": [field.name for field in fields], "demands": required}


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(one)}" for name, one in sorted(surface().items()))
    print("{\n" + ",\n".join(lines) + "\n}")
