# GAPA-Variational. Add --model.backbone_checkpoint PATH.
class_path: gapa_lightning.GAPAModule
