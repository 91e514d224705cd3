"""The built-in tools of Anthropic and OpenAI that a client runs, as functions for any model.

Their makers' models are trained on them, so a request gives only a type.
"""

from typing import Any

_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}


def _function(description: str, *required: str, **properties: object) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"description": description, "parameters": parameters}


def _files(description: str, *commands: str, **more: object) -> dict[str, Any]:
    return _function(
        f"{description} view shows a file or a folder. create writes file_text. str_replace puts "
        "new_str in place of old_str, which must occur once. insert adds insert_text after the "
        "line insert_line.",
        "command",
        command={"type": "string", "enum": ["view", "create", "str_replace", "insert", *commands]},
        **dict.fromkeys(("path", "file_text", "old_str", "new_str"), _TEXT),
        insert_line=_INTEGER,
        insert_text=_TEXT,
        view_range={"type": "array", "items": _INTEGER, "description": "The first and last line."},
        **more,
    )


# By type, without its date.
ANTHROPIC_TOOLS = {
    "bash": _function(
        "Run a command in a shell that keeps its state, or restart the shell.",
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    "text_editor": _files("Read or edit the file at path."),
    "memory": _files(
        "Keep notes between conversations, as files under /memories.",
        *("delete", "rename"),
        **dict.fromkeys(("old_path", "new_path"), _TEXT),
    ),
}
OPENAI_TOOLS = {
    "shell": _function(
        "Run shell commands, one after another.",
        "commands",
        commands={"type": "array", "items": _TEXT},
        timeout_ms=_INTEGER,
    ),
    "apply_patch": _function(
        "Create, update or delete one file. Each line of diff starts with + if it is new, - if it "
        "goes, or a space if it stays. In an update, a line of @@ opens each hunk.",
        *("type", "path", "diff"),
        type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        path=_TEXT,
        diff=_TEXT,
    ),
}
# The field of an item `TYPE_call` that holds the function's arguments.
ARGUMENT_FIELDS = {"shell": "action", "apply_patch": "operation", "tool_search": "arguments"}
