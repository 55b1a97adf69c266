"""Parses a YAML file into a tree of nodes, in which every scalar is still text and knows its line.

A message from here never quotes the file, because any line may hold an API key.
"""

import json
import re
from collections.abc import Mapping

import yaml
from yaml.reader import ReaderError

from pipeline.core.errors import SetupError

_REFERENCE = r"(\$?)\$\{([^{}\n]*)\}"


class _Loader(yaml.BaseLoader):
    """Reads the structure from a tidied copy of the text, and every value from the text as it was written.

    PyYAML decides by `peek` and copies by `prefix`, so the two texts only need to have the same length.
    """

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._tidied = "\n".join(map(_tidy, text.split("\n"))) + "\0"

    def peek(self, index: int = 0) -> str:
        return self._tidied[self.pointer + index]


def decoded(data: bytes) -> str:
    # Bytes of another encoding become U+FFFD, which is harmless in a comment and refused in a key or a value.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Files that were joined have byte-order marks inside, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"\r*\n|\r", "\n", text.replace("\ufeff", "").rstrip("\x1a\0"))


def compose(data: bytes, file: str) -> yaml.Node | None:
    text = decoded(data)
    try:
        documents = [node for node in yaml.compose_all(text, _Loader) if not is_null(node)]
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise SetupError(f"{file}, line {line}: a control character; save the file as plain text in UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        raise SetupError(f"{file}, {_explain(error, text)}.") from None
    except RecursionError:
        raise SetupError(f"{file} is nested too deeply; settings are at most three levels deep.") from None
    except (ValueError, OverflowError):
        raise SetupError(f"{file} has a \\U escape or a %YAML version that is out of range; remove it.") from None
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise SetupError(f"{file}, line {line}: a second YAML document; remove the `---` above it.")
    return documents[0] if documents else None


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.style is None and node.value.lower() in ("", "~", "null")


def references(text: str) -> list[str]:
    return [name for escaped, name in re.findall(_REFERENCE, text) if not escaped]


def expand(text: str, environ: Mapping[str, str], where: str) -> str:
    """Replaces each `${NAME}` of a scalar. `$${NAME}` stays as the text `${NAME}`."""

    def value(match: re.Match[str]) -> str:
        escaped, name = match.groups()
        if escaped:
            return f"${{{name}}}"
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SetupError(f"{where}: only a variable's name can stand in ${{...}}; there is no form with a default.")
        if name not in environ:
            raise SetupError(f"{where}: the variable {name} is not set; set it, or write the value here.")
        return environ[name]

    if "${" in re.sub(_REFERENCE, "", text):
        raise SetupError(f"{where}: a `${{` has no closing brace; write ${{NAME}}.")
    return re.sub(_REFERENCE, value, text)


def _tidy(line: str) -> str:
    """Replaces, one for one, the characters that people mean well by and PyYAML stumbles over."""
    tidy = line.rstrip().ljust(len(line))
    # Text copied from a web page has no-break spaces for its indentation and after its colons.
    tidy = re.sub(r"(?:^|(?<=[:,-]))[ \xa0]+", lambda match: " " * len(match[0]), tidy)
    # YAML forbids tabs as indentation only, but PyYAML refuses them anywhere outside quotes.
    rest = tidy.lstrip(" \t")
    indent = 0 if rest.startswith("#") else len(tidy) - len(rest)
    tidy = tidy[:indent] + re.sub(r"(?<!\\)\t", " ", tidy[indent:])
    # People write `[${KEY}]`, but braces are syntax inside a YAML list.
    return re.sub(r"\$\{([^{}]*)\}", r"$_\1_", tidy)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    said = f"{error.context} {error.problem}"
    if text[mark.index : mark.index + 1] == "\t":
        problem = "it is indented with a tab; use spaces"
    elif text.startswith("```", mark.index):
        problem = "it is a Markdown fence; remove the lines that start with ```"
    elif any(word in said for word in ("alias", "anchor", "tag", "directive", "start any token")):
        # PyYAML's own words would repeat the name, which may be a key that starts with such a character.
        problem = "a value that starts with one of * & ! % @ ` needs quotes, and an *alias needs one &anchor above it"
    elif "could not find expected ':'" in said and error.context_mark:
        mark, problem = error.context_mark, "expected `key: value`, with a space after the colon"
    else:
        problem = f"{error.problem}; check the indentation, the quotes and the space after each colon"
        if error.context_mark and error.context_mark.line != mark.line:
            problem += f", from line {error.context_mark.line + 1} on"
    return f"line {mark.line + 1}: not valid YAML: {problem}"
