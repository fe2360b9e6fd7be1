"""What the rules know about the data flow within one run.

Start with `graph`, which walks the flow in both directions. The others build on it:

- `activations`: softmax, sigmoid and the losses that apply them, whether fused or spelled out.
- `calls`: which ops one Python call is made of.
- `influence`: whether a change to some elements reaches the run's results.
- `integers`: what a cast or an integer op has lost.
- `rule`: the base of the rules that go by the flow alone.
- `draws`: random draws, and how they reach training.
- `states`: running averages that are never carried forward.
"""
