# GAPA-Variational as published. Add --model.backbone_checkpoint PATH.
class_path: gapa_lightning.GAPAModule
init_args:
  layers: first
  noise: gaussian
  joint: false
