# A noisy 1-D curve with a gap in its inputs.
class_path: gapa_lightning.datamodules.ToyDataModule
init_args:
  seed: 0
  batch_size: 256
