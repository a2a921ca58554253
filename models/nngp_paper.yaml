# The published settings for 10,000 MNIST images, which datamodules/mnist.yaml selects.
class_path: gapa_lightning.NNGPModule
init_args:
  activation: relu
  depth: 3
  weight_variance: 0.8
  bias_variance: 0.07
  noise_variance: 1.0e-10
  noise: gaussian
