# The exact GP of an infinitely wide convolutional network. Its values were chosen for MNIST.
class_path: gapa_lightning.NNGPModule
init_args:
  image_shape: [1, 28, 28] # channels, height, width
  kernel_size: [7, 3, 3]
  stride: [3, 1, 1]
  padding: [valid, same, same]
  pool_size: 2 # after the first layer
  weight_variance: 2.0 # null chooses it from the data
  bias_variance: 0.01
