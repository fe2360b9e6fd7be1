"""The files of a recording, as docs/reference/recording-format.md describes them.

Start with `layout`, which names the files. `encoding` and `decoding` turn a run into protobuf messages and back,
`arrays` stores values, `privacy` removes what the user withholds, and `folder` hides whether storage is local.
"""
