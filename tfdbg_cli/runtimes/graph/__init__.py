"""What the adapters of graph runtimes share. Such a runtime's call can be run again, one node at a time.

The program's own call runs unchanged and gives the program its result. To look inside it, tfdbg replays the graph.

Start with `call`: GraphCall is all that an adapter has to write. `driver` takes a call from run-start to run-end.
`tracer` turns each replayed node into an execution, `replay` recomputes values that were dropped, and `agreement`
checks the replay against the program's own call.
"""
