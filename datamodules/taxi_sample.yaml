# A local sample of taxi trips from 2018 to 2020. Its figures are not the benchmark's.
class_path: gapa_lightning.datamodules.TaxiDataModule
init_args:
  sample: true
  batch_size: 256
