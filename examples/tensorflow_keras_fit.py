"""A Keras model whose loss turns to NaN in the third step of `fit`. The script knows nothing of tfdbg.

tfdbg check examples/tensorflow_keras_fit.py     # names the line, the step and the element
tfdbg examples/tensorflow_keras_fit.py           # then: break net/log_features/Log, continue, step, inject
"""

import keras
import numpy as np


class LogFeatures(keras.layers.Layer):
    def call(self, counts):
        return keras.ops.log(counts)


keras.utils.set_random_seed(0)
counts = np.random.default_rng(0).integers(1, 50, (16, 3)).astype("float32")
prices = counts.sum(axis=1) / 50
counts[9, 1] = 0  # one customer bought nothing

model = keras.Sequential(
    [
        keras.Input([3]),
        LogFeatures(),
        keras.layers.Dense(8, "relu", name="hidden"),
        keras.layers.Dense(1, name="price"),
    ],
    name="net",
)
model.compile("adam", "mse")
history = model.fit(counts, prices, batch_size=4, shuffle=False, verbose=0)
print("loss", history.history["loss"][0])
