# The exact GP of an infinitely wide ReLU network. Whatever is null is chosen from the data.
class_path: gapa_lightning.NNGPModule
init_args:
  activation: relu
  depth: null
  weight_variance: null
  bias_variance: null
  noise_variance: null
  criterion: likelihood
