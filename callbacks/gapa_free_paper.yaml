# GAPA-Free as published.
class_path: gapa_lightning.GAPACallback
init_args:
  layers: first
  noise: gaussian
  joint: false
