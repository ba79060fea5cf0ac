"""Where an envelope's parts go in a CloudEvent, if the specification has no place for them."""

CORRELATION = "correlationid"
CAUSATION = "causationid"
VERSION = "sagadataversion"
"""The `@stored` version of the data, if it is not 1."""
FORMAT = "sagadataformat"
"""Says how the data is keyed. Without it, the class's own naming rules hold."""
STORED = "stored"
"""The format of an exported log: each field is under its name in Python, as in a store."""
HEADERS = "sagaheaders"
"""A JSON object of the headers whose names or values an extension cannot have."""

CORE = frozenset({"specversion", "id", "source", "type", "time", "datacontenttype"})
NOT_HEADERS = CORE | {"data", "data_base64", CORRELATION, CAUSATION, VERSION, FORMAT, HEADERS}

TRACING = ("traceparent", "tracestate", "baggage")
"""The W3C headers that carry a trace. Their names may come in any case."""

NOT_INHERITED = frozenset(
    {
        "authclaims",
        "authid",
        "authtype",
        "dataref",
        "dataschema",
        "deprecated",
        "deprecationfrom",
        "deprecationmigration",
        "deprecationsunset",
        "expirytime",
        "recordedtime",
        "sampledrate",
        "sequence",
        "sequencetype",
        "severitynumber",
        "severitytext",
    }
)
"""Standard attributes that describe one event, and would be false of a command that it causes."""

NO_SOURCE = "urn:occurrent-saga:local"
"""Stands for the empty source, which a CloudEvent cannot have."""
BARE = "saga.Json"
"""The type of an event that has no class, such as a dict."""
