"""Prints the API's OpenAPI document for `npm run types`."""

import json

import msgspec

from agent_lab_sidecar.common.codec import Record, StrictRecord, get_message_schema
from agent_lab_sidecar.reports.html import HtmlReport
from agent_lab_sidecar.server.routes import get_openapi_document

document = get_openapi_document()
schemas = document["components"]["schemas"]
schemas |= msgspec.json.schema_components(
    [HtmlReport], schema_hook=get_message_schema, ref_template="#/components/schemas/{name}"
)[1]

# JSON Schema marks a field with a default as optional, but a response contains it unless its record omits defaults.
record_types = [Record]
for record_type in record_types:
    record_types += record_type.__subclasses__()
    schema = schemas.get(record_type.__name__)
    if schema and not issubclass(record_type, StrictRecord) and not record_type.__struct_config__.omit_defaults:
        schema["required"] = list(schema["properties"])

print(json.dumps(document))
