# A Laplace approximation. Add --model.backbone_checkpoint PATH, and choose with --model.method.
class_path: gapa_lightning.LaplaceModule
