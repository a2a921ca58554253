# The GAPA paper's recipe. Its batches have 100 rows, so add --data.batch_size 100.
class_path: gapa_lightning.BackboneModule
init_args:
  recipe: plain
  depth: 3
  width: 200
  activation: tanh
  learning_rate: 0.01
  weight_decay: 0.01
  schedule: constant
  steps: 20000
