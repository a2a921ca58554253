# Release years of 515,345 songs. Downloads 211 MB unless the data folder has it.
class_path: gapa_lightning.datamodules.YearDataModule
init_args:
  batch_size: 256
