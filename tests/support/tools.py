from counterfoil.catalog.policy import check_layer
from counterfoil.catalog.tool import ToolRecord, build_tool, loosening_hints


def obj(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def make_record(schema, **more):
    definition = {"name": "t", "inputSchema": schema, **more}
    return ToolRecord("s", "t", "t", definition, definition, loosening_hints(definition), {})


def make_tool(schema, **policy):
    return build_tool(make_record(schema), {"t": check_layer(policy)})
