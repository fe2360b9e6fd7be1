"""Follows the structure of training: steps, backward passes, updates and the results that the program uses.

Start at `reporter`, which describes the program to the shared segmenter. `backward` ties gradients to their forward
ops, and `results` decides which tensors can make a run faulty.
"""
