"""Schemas that are short to send and dear to compile."""


def following(schema):
    """The request's fields. Under `strict`, nothing of the schema may be left out."""
    wrapped = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": wrapped}}


def optional_letters(count):
    return {"type": "string", "pattern": "a?" * count}


def chain_of_references(length, width=1):
    """Each object has `width` properties that all refer to the next."""

    def link(index):
        names = "abcdefgh"[:width]
        properties = {name: {"$ref": f"#/$defs/d{index + 1}"} for name in names}
        return {"type": "object", "properties": properties, "required": list(names)}

    links = {f"d{index}": link(index) for index in range(length)}
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}
