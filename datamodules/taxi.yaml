# Prices of New York taxi trips in January 2023. Downloads 48 MB unless the data folder has it.
class_path: gapa_lightning.datamodules.TaxiDataModule
init_args:
  batch_size: 256
