"""Traces calls of graphs: `Session.run` and `tf.function`.

The real call, which is the one that the program asked for, is made once. To see inside it, `reader` turns the graph
into a `program` of instructions, which `interpreter` replays on saved values. Ops that must not run twice are called
effects. The replay takes their outputs from `taps`, which are extra outputs added to the real call.

Start at `tracer`, which makes each call a run, and go on to `call`, which joins the real call to its replays.
"""
