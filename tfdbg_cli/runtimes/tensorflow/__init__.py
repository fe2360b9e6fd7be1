"""The TensorFlow adapter: sessions, `tf.function`, eager code and Keras.

Start at `adapter`, which offers `wrappers` for one object and `hooks` for a whole program. The hooks send each call of
a graph to the `graph` package, and each eager op to the `eager` package. The other modules here serve both packages.
`internals` holds every private name of TensorFlow and Keras that the adapter uses.
"""
