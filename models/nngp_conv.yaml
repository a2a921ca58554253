# The exact GP of an infinitely wide convolutional network. The values were chosen on MNIST's validation images.
class_path: gapa_lightning.NNGPModule
init_args:
  image_shape: [1, 28, 28] # channels, height, width
  kernel_size: [7, 3, 3]
  stride: [2, 2, 1]
  padding: same
  weight_variance: 2.0 # null chooses it from the data
  bias_variance: 0.01
