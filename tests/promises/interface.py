"""The names that a program can be written against, and which of them the user docs show."""

import inspect
import re
from types import SimpleNamespace

import typer.main

import jetfleet_client
from jetfleet_agent.cli import app as agent
from jetfleet_agent.config import Config as AgentConfig
from jetfleet_protocol import topics
from jetfleet_server.app.web import create_app
from jetfleet_server.cli.main import command_line
from jetfleet_server.core.config import Config as ServerConfig
from jetfleet_server.modelfiles.version_settings import VersionSettings
from tests.support.needs import ROOT

FOR_CONTRIBUTORS = ("architecture.md", "benchmarks.md", "development.md")


def commands(command=None, words=()):
    """Each command's words, and the command."""
    if command is None:
        for name, app in (("jetfleet", command_line()), ("jetfleet-agent", agent)):
            yield from commands(typer.main.get_command(app), (name,))
        return
    yield words, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def flags(command):
    options = (each for each in command.params if each.param_type_name == "option")
    return [flag for each in options for flag in (*each.opts, *each.secondary_opts)]


def openapi():
    return create_app(SimpleNamespace(config=ServerConfig(hosts=["a"], brokers=["a:1"]))).openapi()


def names():
    for words, command in commands():
        arguments = [each.name.upper() for each in command.params if each.param_type_name == "argument"]
        yield f"command {' '.join(words)}: {' '.join([*arguments, *flags(command)])}"
    document = openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield f"route {method.upper()} {path}: {' '.join(each['name'] for each in route.get('parameters', ()))}"
            body = route.get("requestBody", {}), route["responses"].get("200", {})
            for side, described in zip(("request", "answer"), body, strict=True):
                if found := re.search(r"#/components/schemas/(\w+)", str(described)):
                    fields = document["components"]["schemas"][found[1]].get("properties", ())
                    yield f"{side} {method.upper()} {path}: {' '.join(fields)}"
    for file, schema in (("agent.toml", AgentConfig), ("server.toml", ServerConfig), ("--config", VersionSettings)):
        yield f"settings {file}: {' '.join(schema.model_fields)}"
    for name in jetfleet_client.__all__:
        kind = getattr(jetfleet_client, name)
        yield f"class {name}: {' '.join(base.__name__ for base in kind.__mro__[1:])}"
        inherited = (base for base in kind.__mro__ if base is kind or base.__name__[0] == "_")
        for method, function in (item for base in inherited for item in vars(base).items()):
            if inspect.isfunction(function) and (method[0] != "_" or (name, method) == ("Client", "__init__")):
                yield f"method {name}.{method}: {' '.join(inspect.signature(function).parameters)}"
    yield f"topics gate-1: {topics.up('gate-1')} {topics.down('gate-1')} {topics.everyone()}"


def table(lines):
    return {thing: set(parts.split()) for thing, _, parts in (line.partition(":") for line in lines)}


def documented():
    """Keep the names that stand as code in the user docs. They point to /openapi.json, and so show every route."""
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name not in FOR_CONTRIBUTORS)]
    code = " ".join(" ".join(re.findall(r"(?s)```.*?```|`[^`]+`", page.read_text())) for page in pages)
    words, shown = set(re.findall(r"[\w-]+", code)), {}
    for thing, parts in table(names()).items():
        kind, _, name = thing.partition(" ")
        if kind in ("route", "topics"):
            shown[thing] = parts
        elif kind in ("request", "answer", "settings"):
            shown |= {thing: parts & words} if parts & words else {}
        elif re.split("[ .]", name)[-1] in (*words, "__init__"):
            shown[thing] = parts & words
    return shown
