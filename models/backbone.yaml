# The default recipe. It trains for 20,000 steps or 200 epochs, whichever is shorter.
class_path: gapa_lightning.BackboneModule
init_args:
  depth: 3
  width: 200
  activation: tanh
  learning_rate: 0.003
  weight_decay: 0.0
  schedule: cosine
