"""What ops do, in words that are the same for every runtime, so that analysis needs to know no op's name.

Start at `kinds`. `details` tells apart ops of one kind, and `arithmetic` computes an op again in a wider dtype.
`tensorflow` gives the kinds of TensorFlow's ops, which its adapter and the reader of its dumps both need.
"""
