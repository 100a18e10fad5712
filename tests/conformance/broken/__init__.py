"""Plugins with one fault each. Most derive from a template of `new-plugin`, which passes."""

import importlib
import re
import sys
import types

import attrs

import xferkit

FAULTS = {}


@attrs.frozen
class Fault:
    target: str
    rule: str
    # A pattern for what the rule must report.
    seen: str
    # Whether the rule can only wait for its deadline.
    slow: bool
    gpu: bool


def breaks(rule, seen, *, hook=None, slow=False, gpu=False, offers=()):
    """Makes the class a plugin. It takes the `Options` and `scratch` that its module has."""

    def add(cls):
        plugin = cls.plugin = types.ModuleType(cls.__name__)
        options = getattr(sys.modules[cls.__module__], "Options", None)
        if options:
            plugin.Options = options
        plugin.scratch = getattr(sys.modules[cls.__module__], "scratch", None)
        plugin.CONTRACT, plugin.TRAITS = 2, xferkit.Traits(capabilities=offers)
        factory = (lambda options: cls(options)) if options else (lambda: cls())
        setattr(plugin, f"xferkit_{hook or rule.partition('.')[0]}", xferkit.hookimpl(factory))
        kind = cls.__module__.rpartition(".")[2]
        name = kind + re.sub("[A-Z]", lambda m: f"-{m[0].lower()}", cls.__name__)
        FAULTS[name] = Fault(f"{cls.__module__}:{cls.__name__}.plugin", rule, seen, slow, gpu)
        return cls

    return add


def load():
    for kind in ("storage", "served", "framed", "ranking", "staging", "write", "control"):
        importlib.import_module(f"{__name__}.{kind}")
    return FAULTS
