"""Finds plugins by name, imports those that are asked for, and calls their hooks."""

import contextlib
import typing
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

import attrs
import pluggy

from xferkit import hookspecs
from xferkit.config.files import merge_file
from xferkit.config.options import Role, as_table, build, fold, with_role
from xferkit.config.settings import DEFAULT_STAGING, split
from xferkit.contracts import Traits
from xferkit.contracts.storage import Expiring, Listing
from xferkit.errors import ConfigError, Unavailable, suggest
from xferkit.hookspecs import CONTRACT_VERSION, HOOKS, Plugin
from xferkit.runtime.exposure import refuse_if_reachable

_FROM_VERSION_1 = (
    "In its module, set CONTRACT = 2, list the capabilities of its objects in "
    'TRAITS = xferkit.Traits(capabilities=...), and give role="directory" to each option that '
    'says where records are kept, and role="capacity" to one that limits them.'
)


@attrs.frozen
class PluginInfo:
    """What `installed_plugins` knows of one plugin. `problem` is None if it can run here."""

    name: str
    hooks: tuple[str, ...]
    summary: str
    problem: str | None
    traits: Traits = Traits()


class Registry:
    """One connector's plugins, and the config that selects them.

    Wherever a method takes the `name` of a plugin, the name of one of the config's tiers does too.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._entry_points: dict[str, list[EntryPoint]] = defaultdict(list)
        for entry_point in entry_points(group="xferkit"):
            self._entry_points[fold(entry_point.name)].append(entry_point)
        self._manager = pluggy.PluginManager("xferkit")
        self._manager.add_hookspecs(hookspecs)
        # The whole config as it was written, with its file merged in.
        self.values = merge_file(values)
        self.settings, self._tables = split(self.values, self._entry_points)

    @property
    def names(self) -> list[str]:
        return sorted(found[0].name for found in self._entry_points.values())

    def validate(self) -> None:
        """Checks every name and option in the config, and opens nothing."""
        for key, name in self.settings.selected:
            self._factory(key, name)
            self.options(name)
        for name in self.settings.tiers if self.settings.ttl else ():
            if not {Expiring, Listing} & set(self.traits(name).capabilities):
                raise ConfigError(
                    f'ttl is set, but storage "{name}" cannot expire records. Remove one of them.'
                )
        if unused := self.unused():
            name = unused[0]
            keys = " or ".join(self.keys(name))
            raise ConfigError(
                f'the config has options for "{name}", but does not use that plugin. '
                f'Set {keys} to "{name}", or remove them.'
            )
        for name in self._tables.keys() & DEFAULT_STAGING.values():
            self.options(name)

    def unused(self) -> list[str]:
        """The plugins that the config has options for, but does not select."""
        used = [self.plugin_of(name) for _, name in self.settings.selected]
        used += DEFAULT_STAGING.values()
        return [name for name in self._tables if name not in map(fold, used)]

    def open(self, key: str, name: str) -> Any:
        """A new object from the plugin `name`, for the hook that the config key `key` selects."""
        factory, options = self._factory(key, name), self.options(name)
        with _blame(f'{key} "{name}"'):
            _check(self.plugin(name))
            if self.traits(name).open_ports and not self.settings.insecure:
                refuse_if_reachable()
            tier = self.settings.tier(name)
            read_only = bool(tier and tier.read_only)
            opened = factory(options=options, read_only=read_only, secret=self.settings.secret)
            if self.settings.ttl and self.traits(name).offers(opened, Expiring):
                opened.expire_after(self.settings.ttl)
            return opened

    def exists(self, name: str) -> bool:
        """False if opening this tier would make it, as far as its plugin says."""
        with _blame(f'storage "{name}"'):
            return bool(self.plugin(name).exists(self.options(name)))

    def can_remove(self, name: str) -> bool:
        """In a plugin that does not declare `Listing`, the name `remove` may mean anything."""
        plugin = self.plugin(name)
        return Listing in plugin.TRAITS.capabilities and plugin.remove is not None

    def remove(self, name: str) -> int:
        """Gives the bytes that were freed."""
        remove = self.plugin(name).remove
        assert remove
        with _blame(f'storage "{name}"'):
            return int(remove(self.options(name)))

    def plugin_of(self, name: str) -> str:
        tier = self.settings.tier(name)
        return tier.plugin if tier else name

    def tier_config(self, name: str) -> dict[str, Any]:
        """A whole config with this tier alone, from which another process can open it."""
        tier = self.settings.tier(name)
        assert tier
        item = attrs.asdict(tier, recurse=False) | {"options": self.table(name)}
        return {"storage": [item], "ttl": self.settings.ttl, "insecure": self.settings.insecure}

    def plugin(self, name: str) -> Plugin:
        return Plugin.of(self.module(name))

    def traits(self, name: str) -> Traits:
        return self.plugin(name).TRAITS

    def options_class(self, name: str) -> type:
        return self.plugin(name).Options

    def options(self, name: str) -> object:
        return build(self.options_class(name), self.table(name), f"{name}.")

    def options_with_role(self, name: str, role: Role) -> dict[str, Any]:
        options = self.options(name)
        return {key: getattr(options, key) for key in with_role(type(options), role)}

    def table(self, name: str) -> dict[str, Any]:
        """The options as they were written, with a tier's own over its plugin's."""
        plugin, tier = self.plugin_of(name), self.settings.tier(name)
        return {
            **as_table(self._tables.get(fold(plugin)), f"{plugin}."),
            **(tier.options if tier else {}),
        }

    def keys(self, name: str) -> list[str]:
        """The config keys under which a plugin can be selected."""
        hooks = {hook.name for hook in self._manager.get_hookcallers(self.module(name)) or ()}
        return [key for key, hook in HOOKS.items() if hook in hooks]

    def module(self, name: str) -> Any:
        name = self.plugin_of(name)
        if (module := self._manager.get_plugin(fold(name))) is not None:
            return module
        found = self._entry_points.get(fold(name))
        if not found:
            raise ConfigError(f"no plugin is named {name!r:.80}. {suggest(fold(name), self.names)}")
        with _blame(f'plugin "{name}"'):
            if len(found) > 1:
                owners = " and ".join(one.dist.name if one.dist else one.value for one in found)
                raise Unavailable(
                    f"{owners} both provide it", "Uninstall one, or rename its entry point."
                )
            module = _import(found[0])
            _check_declarations(module)
            self._register(module, fold(name))
        return module

    def describe(self, name: str) -> PluginInfo:
        hooks: tuple[str, ...] = ()
        summary, problem, traits = "", None, Traits()
        try:
            module = self.module(name)
            hooks = tuple(HOOKS[key].removeprefix("xferkit_") for key in self.keys(name))
            summary = (module.__doc__ or "").strip().partition("\n")[0]
            traits = self.traits(name)
            _check(self.plugin(name))
        except Unavailable as error:
            problem = str(error).removeprefix(f'plugin "{name}": ')
        return PluginInfo(self._entry_points[fold(name)][0].name, hooks, summary, problem, traits)

    def _register(self, module: Any, name: str) -> None:
        # A manager of its own first, so that a faulty plugin leaves no trace in the shared one.
        probe = pluggy.PluginManager("xferkit")
        probe.add_hookspecs(hookspecs)
        try:
            probe.register(module, name)
            probe.check_pending()
        except pluggy.PluginValidationError as error:
            raise Unavailable(
                " ".join(str(error).split()),
                f"The hooks are {', '.join(HOOKS.values())}, and each takes `options`.",
            ) from None
        if not probe.get_hookcallers(module):
            raise Unavailable("it implements no hook", "Mark its hooks with @xferkit.hookimpl.")
        if self._manager.is_registered(module):
            raise Unavailable("its module has a second plugin name", "Use one of the two names.")
        self._manager.register(module, name)

    def _factory(self, key: str, name: str) -> pluggy.HookCaller:
        name = self.plugin_of(name)
        if fold(name) not in self._entry_points:
            raise ConfigError(
                f"{key}: no plugin is named {name!r:.80}. {suggest(fold(name), self.names)}"
            )
        if key not in (keys := self.keys(name)):
            raise ConfigError(
                f'{key}: "{name}" is a plugin for {" and ".join(keys)}, not for {key}. '
                "Run `xferkit plugins` to see what each one does."
            )
        others = self._manager.get_plugins() - {self.module(name)}
        return self._manager.subset_hook_caller(HOOKS[key], remove_plugins=others)


def installed_plugins(*names: str) -> list[PluginInfo]:
    """The plugins of these names, or all, and whether each can run here. Imports them."""
    registry = Registry({})
    return [registry.describe(name) for name in names or registry.names]


def open_plugin(
    key: str, name: str, options: Mapping[str, Any] | None = None, *, insecure: bool = False
) -> Any:
    """One plugin's bare object, for tests and tools: `open_plugin("storage", "file", {...})`."""
    if key not in HOOKS:
        raise ConfigError(f"{key!r:.80} selects no hook. {suggest(key, HOOKS)}")
    return Registry({"insecure": insecure, **({name: options} if options else {})}).open(key, name)


def _import(entry_point: EntryPoint) -> Any:
    try:
        return entry_point.load()
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        raise Unavailable(
            f"importing {entry_point.value} failed: {type(error).__name__}: {error}",
            "Install what it needs, or reinstall its package.",
        ) from error


def _check_declarations(module: object) -> None:
    plugin = Plugin.of(module)
    version, options = plugin.CONTRACT, plugin.Options
    if not hasattr(module, "CONTRACT") and not hasattr(module, "TRAITS"):
        version = 1  # That version needed no declarations.
    if version != CONTRACT_VERSION:
        raise Unavailable(
            f"it was written for contract version {version!r:.20}, "
            f"and this xferkit has {CONTRACT_VERSION}",
            _FROM_VERSION_1 if version == 1 else "Upgrade the older of the two.",
        )
    if not isinstance(plugin.TRAITS, Traits):
        raise Unavailable("its TRAITS has another type", "Make it with xferkit.Traits(...).")
    if not (isinstance(options, type) and attrs.has(options)):
        raise Unavailable("its Options is not an attrs class", "Decorate it with @attrs.frozen.")
    try:
        hints = typing.get_type_hints(options)
    except Exception as error:
        raise Unavailable(
            f"the types of its Options do not resolve: {error}", "Import them at module level."
        ) from error
    if untyped := [name for name in attrs.fields_dict(options) if name not in hints]:
        raise Unavailable(f"its option {untyped[0]} has no type", "Annotate it.")


def _check(plugin: Plugin) -> None:
    try:
        plugin.check()
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        raise Unavailable(f"its check() raised {error!r}", "Tell the plugin's author.") from error


@contextlib.contextmanager
def _blame(who: str) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise Unavailable(f"{who}: {error.reason}", error.fix) from error.__cause__
    except ConfigError as error:
        raise ConfigError(f"{who}: {error}") from error.__cause__
