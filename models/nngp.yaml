# The GP of an infinitely wide network. Whatever is null is chosen from the data.
class_path: gapa_lightning.NNGPModule
init_args:
  activation: null
  depth: null
  weight_variance: null
  bias_variance: null
  noise_variance: null
  criterion: likelihood
  inducing_points: null # exact. Try 1000 for more rows than memory holds.
