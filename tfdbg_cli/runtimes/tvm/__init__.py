"""Watches TVM's Relax virtual machine, kernel by kernel.

Start at `wrappers`, which makes each call of a VM a `call.VmCall`. `launches` hears each kernel through the VM's
instrument, `kernel_graph` joins the kernels into a graph, and `onnx_names` names them after the ONNX model's nodes.
`declaration`, `build` and `feeder` serve `diff`. Only `internals` uses private names.
"""
