"""A graph and a session, debugged as with TensorFlow's own wrapper. At the prompt: run -f has_inf_or_nan, then why."""

import numpy as np
import tensorflow.compat.v1 as tf

import tfdbg_cli as tf_debug

tf.disable_eager_execution()
random = np.random.default_rng(0)

x = tf.placeholder(tf.float32, [None, 4], name="x")
labels = tf.placeholder(tf.float32, [None, 3], name="labels")
weights = tf.Variable(random.normal(size=(4, 3)).astype("float32"), name="weights")
probabilities = tf.nn.softmax(tf.matmul(x, weights))
with tf.name_scope("cross_entropy"):
    loss = -tf.reduce_mean(labels * tf.log(probabilities))
train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    session = tf_debug.LocalCLIDebugWrapperSession(session)
    session.add_tensor_filter("large", lambda datum, tensor: tensor.dtype.kind == "f" and np.abs(tensor).max() > 100)
    for step in range(5):
        batch = random.uniform(size=(8, 4)) * (255 if step == 3 else 1)  # one batch arrives unscaled
        feed = {x: batch, labels: np.eye(3)[random.integers(3, size=8)]}
        print("step", step, "loss", session.run([loss, train], feed)[0])
