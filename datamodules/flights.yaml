# Delays of 273,853 flights from New York in 2013. Installed with the package.
class_path: gapa_lightning.datamodules.FlightsDataModule
init_args:
  seed: 0
  batch_size: 256
