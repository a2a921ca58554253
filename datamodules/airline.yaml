# Delays of 800,000 US flights in 2008. Downloads 109 MB unless the data folder has it.
class_path: gapa_lightning.datamodules.AirlineDataModule
init_args:
  batch_size: 256
