"""Small tools that every layer may import. They know nothing of runs or of frameworks.

Start with `errors`, the failures that a user sees as a message. `registries` is where plug-ins register, `protos` has
the protobuf messages, and `watches` reads DebugTensorWatches from text. `scopes` and `traceable` keep the names and
lines of nested scopes. `samples` has the types for the rows of a batch, and `collective` the call that a rank waits in.
`names`, `nesting`, `progress` and `collector` are helpers.
"""
