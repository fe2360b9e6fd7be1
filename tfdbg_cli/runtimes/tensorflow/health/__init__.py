"""Takes the health figures of TensorFlow's training steps.

Start at `figures`, which hears of each backward pass. `marks` notes, as a `tf.function` is traced, which of its tensors
are the loss, the gradients and the learning rate, and `staged` chooses those that a call will give out.
"""
