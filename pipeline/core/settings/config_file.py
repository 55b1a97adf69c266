"""Reads the settings in config.yaml, by walking its nodes along the schema."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from pipeline.core.errors import SetupError
from pipeline.core.settings import value_parsers, yaml_nodes
from pipeline.core.settings.keys import (
    Given,
    Key,
    KeyPath,
    Named,
    Section,
    Setting,
    flatten,
    nearest,
    parse,
    parse_line,
    quoted,
)
from pipeline.core.stage_discovery import CONFIG_FILE, Folder

_LARGEST = 1_000_000
_DEEPEST = 4
"""As in stages.predictor_1.env.NAME."""

_KEEP_CASE = ("teams",), ("pipelines",)

Entries = dict[str, tuple[Node, Node]]
"""A mapping's key and value nodes, by the key's plain spelling."""


def read_file(
    folder: Folder, schema: Section, environ: Mapping[str, str], unread: Collection[KeyPath]
) -> tuple[dict[KeyPath, Setting], set[str]]:
    """Returns the settings, and the names of the variables that they read."""
    path = Path(folder.root, CONFIG_FILE)
    reader = _Reader(path, schema, environ, unread)
    try:
        _refuse_misnamed(path)
        if not os.path.lexists(path):
            _refuse_misplaced(Path(folder.code, CONFIG_FILE), path, schema)
        elif node := reader.compose():
            reader.section((), schema, node)
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    return reader.settings, reader.variables


def written_keys(root: Path) -> dict[str, str]:
    """The top-level keys that the folder's file gives a value, with where each stands."""
    reader = _Reader(root / CONFIG_FILE, {}, {})
    try:
        node = reader.compose() if reader.file.is_file() else None
    except OSError:
        return {}  # Reading its settings gives the error.
    entries = reader.entries(node) if isinstance(node, MappingNode) else {}
    return {name: reader.where(key) for name, (key, value) in entries.items() if not yaml_nodes.is_null(value)}


def written_values(folder: Folder) -> Iterator[tuple[KeyPath, str]]:
    """Every value of a file that has been read, with the keys above it, and before its variables are replaced."""
    file = Path(folder.root, CONFIG_FILE)
    reader = _Reader(file, {}, {})
    return reader.values((), reader.compose() if file.exists() else None)


def _refuse_misnamed(path: Path) -> None:
    for other in sorted(path.parent.iterdir()):
        if other.name != path.name and re.fullmatch(r"config\.ya?ml(\.ya?ml|\.txt)?", other.name.lower()):
            raise SetupError(f"{other} would be ignored; the settings must be in a file named {path.name}.")


def _refuse_misplaced(other: Path, path: Path, schema: Section) -> None:
    """A config.yaml among the predictors may be a model's own. It is ours if it has only keys that few others have."""
    reader = _Reader(other, schema, {})
    try:
        node = reader.compose() if other.is_file() else None
        names = set(reader.entries(node)) if isinstance(node, MappingNode) else set()
    except (SetupError, OSError):
        return
    if names and names <= {path[0] for path, key in flatten(schema).items() if key.has_variable}:
        raise SetupError(f"{other} would be ignored; move it up to {path}.")


class _Reader:
    def __init__(
        self, file: Path, schema: Section, environ: Mapping[str, str], unread: Collection[KeyPath] = ()
    ) -> None:
        self.unread = unread
        self.file = file
        self.schema = schema
        self.environ = environ
        self.settings: dict[KeyPath, Setting] = {}
        self.variables: set[str] = set()
        self._entries: dict[tuple[Node, bool], Entries] = {}
        self._secrets: set[Node] = set()

    def compose(self) -> Node | None:
        with self.file.open("rb") as stream:
            data = stream.read(_LARGEST + 1)
        if len(data) > _LARGEST:
            raise SetupError(f"{self.file} is over 1MB, too large to be settings; check that it is the right file.")
        return yaml_nodes.compose(data, str(self.file))

    def section(self, path: KeyPath, schema: Section, node: Node) -> None:
        self.refuse_tag(node)
        if yaml_nodes.is_null(node):
            return
        if not isinstance(node, MappingNode):
            raise SetupError(
                f"{self.where(node)}: {'.'.join(path) or 'the file'} expects lines of `key: value`, with a space "
                f"after the colon; got {_kind(node)}. Its keys are {', '.join(schema)}."
            )
        for name, (key_node, value) in self.entries(node).items():
            member = schema.get(name)
            if member is None:
                raise SetupError(f"{self.where(key_node)}: {self.unknown(path, schema, name, value)}")
            if (*path, name) in self.unread:
                self.variables.update(
                    v for _, text in self.values((*path, name), value) for v in yaml_nodes.references(text)
                )
            else:
                self.member((*path, name), member, value)

    def member(self, path: KeyPath, member: Key | Named | Section, node: Node) -> None:
        if isinstance(member, Named):
            self.named(path, member, node)
        elif not isinstance(member, Key):
            self.section(path, member, node)
        elif not (member.optional and yaml_nodes.is_null(node)):
            self.settings[path] = self.setting(path, member, node)

    def named(self, path: KeyPath, member: Named, node: Node) -> None:
        """An entry that is a section gets a setting too, which says where it stands."""
        self.refuse_tag(node)
        if yaml_nodes.is_null(node):
            return
        if not isinstance(node, MappingNode):
            line = "name: folder" if isinstance(member.each, Key) else "name: {key: value}"
            raise SetupError(f"{self.where(node)}: {path[0]} expects lines of `{line}`; got {_kind(node)}.")
        seen: dict[str, str] = {}
        for name, (key_node, value) in self.entries(node, folds=False).items():
            where = self.where(key_node)
            parse(path, Key(value_parsers.url_name), Given(name, where, quoted(name)))
            if (other := seen.setdefault(name.lower(), name)) != name:
                raise SetupError(f"{where}: {path[0]}.{name} differs from {other} only in case; rename one.")
            self.settings[*path, name] = Setting(None, where)
            self.member((*path, name), member.each, value)

    def values(self, path: KeyPath, node: Node | None) -> Iterator[tuple[KeyPath, str]]:
        if isinstance(node, MappingNode) and len(path) < _DEEPEST:
            for name, (_, value) in self.entries(node, folds=path not in _KEEP_CASE).items():
                yield from self.values((*path, name), value)
        for item in node.value if isinstance(node, SequenceNode) else [node]:
            if isinstance(item, ScalarNode):
                yield path, item.value

    def entries(self, node: MappingNode, depth: int = 0, *, folds: bool = True) -> Entries:
        """Applies `<<`. Each mapping is worked out once, or merges of merges would take exponential time."""
        if (node, folds) in self._entries:
            return self._entries[node, folds]
        if depth > 50:
            raise SetupError(f"{self.where(node)}: `<<` merges a section into itself, or through too many others.")
        own: Entries = {}
        merged: Entries = {}
        for key_node, value in node.value:
            if not isinstance(key_node, ScalarNode):
                raise SetupError(f"{self.where(key_node)}: expected the name of a key; got {_kind(key_node)}.")
            name = self.text(key_node).strip()
            name = name.lower().replace("-", "_") if folds else name
            if name == "<<":
                for source in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(source, MappingNode):
                        raise SetupError(f"{self.where(key_node)}: `<<` expects a section, such as *name.")
                    merged = self.entries(source, depth + 1, folds=folds) | merged
            elif name in own:
                first = own[name][0].start_mark.line + 1
                raise SetupError(
                    f"{self.where(key_node)}: {_named(name, value)} is already set on line {first}; keep one."
                )
            else:
                own[name] = key_node, value
        self._entries[node, folds] = merged | own
        return self._entries[node, folds]

    def setting(self, path: KeyPath, key: Key, node: Node) -> Setting:
        self.refuse_tag(node)
        if key.secret:  # An alias can bring the same node up again under another key.
            self._secrets.update(node.value if isinstance(node, SequenceNode) else [node])
        if key.pairs and (isinstance(node, MappingNode) or yaml_nodes.is_null(node)):
            return Setting(self.pairs(path, key, node), self.where(node))
        if key.many and isinstance(node, SequenceNode):
            items = [parse(path, key, self.given(path, item)) for item in node.value]
            return Setting(tuple(dict.fromkeys(items)), self.where(node))
        return parse_line(path, key, self.given(path, node))

    def pairs(self, path: KeyPath, key: Key, node: Node) -> tuple[object, ...]:
        items = []
        for name, value in self.entries(node, folds=False).values() if isinstance(node, MappingNode) else ():
            given = self.given(path, value)
            items.append(parse(path, key, Given(f"{name.value}={given.text}", given.where, given.shown)))
        return tuple(items)

    def given(self, path: KeyPath, node: Node) -> Given:
        where = self.where(node)
        if not isinstance(node, ScalarNode):
            raise SetupError(f"{where}: {'.'.join(path)} expects a value here; got {_kind(node)}.")
        text = "" if yaml_nodes.is_null(node) else self.text(node)
        self.refuse_tag(node)
        if node.style is None and node.end_mark.line > node.start_mark.line:
            # YAML folds the next lines into the value, whatever they were meant to be; a key, perhaps.
            raise SetupError(
                f"{where}: the value of {'.'.join(path)} runs on into the next line; check its indentation."
            )
        self.variables.update(yaml_nodes.references(text))
        return Given(yaml_nodes.expand(text, self.environ, where), where, self.shown(node))

    def shown(self, node: ScalarNode) -> str:
        if node in self._secrets:
            return "a secret"
        if node.end_mark.line > node.start_mark.line:
            return "several lines"
        # What a variable holds is not shown: it may be a secret in the wrong place.
        written = quoted(node.value)
        return f"something else from {written}" if yaml_nodes.references(node.value) else written

    def text(self, node: ScalarNode) -> str:
        text: str = node.value
        if "\ufffd" in text:
            raise SetupError(
                f"{self.where(node)}: a character here is not UTF-8, and could be one of several (Windows-1252, "
                "perhaps); save the file as UTF-8."
            )
        if node.style is None and text.startswith(("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")):
            raise SetupError(f'{self.where(node)}: curly quotes are no quotes to YAML; use straight ones (").')
        return text

    def refuse_tag(self, node: Node) -> None:
        if not re.fullmatch(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)", node.tag):
            raise SetupError(f"{self.where(node)}: YAML tags are not read; quote a value that starts with `!`.")

    def unknown(self, path: KeyPath, schema: Section, name: str, value: Node) -> str:
        keys = flatten(self.schema)
        homes = [other[: other.index(name)] for other in keys if name in other]
        if homes and path[:1] != ("teams",):
            home = f"under {'.'.join(homes[0])}" if homes[0] else "at the top level, not indented"
            return (
                f"{name} belongs {'under the name of one stage, in stages' if name in ('gather', 'after') else home}."
            )
        if path == ("stages",):
            meant = nearest(name, schema, cutoff=0)
            return f"{_named(name, value)} is no stage; did you mean {meant}? The names are {', '.join(schema)}."
        start = f"{_named(name, value)} is no key{' of ' + '.'.join(path) if path else ''}"
        if meant := nearest(name, schema):
            return f"{start}; did you mean {meant}?"
        if meant := nearest(name, (other[-1] for other in keys), cutoff=0.8):
            return f"{start}; did you mean {next('.'.join(other) for other in keys if other[-1] == meant)}?"
        return f"{start}; the keys are {', '.join(schema)}."

    def where(self, node: Node) -> str:
        return f"{self.file}, line {node.start_mark.line + 1}"


def _named(name: str, value: Node) -> str:
    """An API key can land in a name's place: `{api_keys: a, b}` and `{api_keys:a}` both make one with no value."""
    bare = isinstance(value, ScalarNode) and value.value == ""
    return quoted(name) if re.fullmatch(r"[\w. ]+", name) and not bare else "the name here"


def _kind(node: Node) -> str:
    if isinstance(node, ScalarNode):
        return "a single value"
    return "a list" if isinstance(node, SequenceNode) else "a section of keys"
