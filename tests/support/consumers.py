"""Reads reports back as GitHub's runner, a Markdown viewer and a SARIF tool do."""

import json
import re
from urllib.parse import unquote

import jsonschema
from markdown_it import MarkdownIt

from programs import FIXTURES


def commands(log):
    """Level, properties and message of what GitHub's runner takes for a command."""

    def unescaped(value, *codes):
        for code in ("%0D", "%0A", *codes, "%25"):
            value = value.replace(code, unquote(code))
        return value

    found = []
    for line in re.split("[\r\n]", log):
        command = re.fullmatch(r"\s*::(\S*?)(?: (.*?))?::(.*)", line)
        if not command:
            assert "##[" not in line  # the older form of a command, which the runner still obeys
            continue
        level, pairs, message = command.groups(default="")
        properties = {}
        for pair in filter(None, pairs.split(",")):
            name, value = pair.split("=", 1)
            properties[name] = unescaped(value, "%3A", "%2C")
        found.append((level, properties, unescaped(message)))
    return found


def code_blocks(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


def prose(markdown):
    return [
        token.content for token in MarkdownIt().parse(markdown) if token.content and token.type != "fence"
    ]


def applied(source, replacements):
    """SARIF gives every region in the file as it was. Without `endColumn`, one ends with its line's text."""
    lines = source.split("\n")

    def offset(line, column):
        start = sum(len(earlier) + 1 for earlier in lines[: line - 1])
        if column:
            return start + column - 1
        return start + len(lines[line - 1].removesuffix("\r"))

    for replacement in sorted(replacements, key=lambda r: -r["deletedRegion"]["startLine"]):
        region = replacement["deletedRegion"]
        assert region["endLine"] <= len(lines)
        start = offset(region["startLine"], region["startColumn"])
        end = offset(region["endLine"], region.get("endColumn"))
        source = source[:start] + replacement["insertedContent"]["text"] + source[end:]
    return source


def valid_sarif(text):
    """The log, once it has passed the official schema."""
    schema = json.loads((FIXTURES / "sarif/sarif-schema-2.1.0.json").read_bytes())
    log = json.loads(text)
    jsonschema.Draft4Validator(schema, format_checker=jsonschema.FormatChecker()).validate(log)
    return log
