"""Recognizes training, for which JAX has no `backward()` or `optimizer.step()` to hook.

Start at `tracker`, which reports backward passes and updates to the segmenter. `data_flow` finds them in a jaxpr, and
`resuming` reads how far a restored optimizer had got. For the health figures, start at `figures`.
"""
