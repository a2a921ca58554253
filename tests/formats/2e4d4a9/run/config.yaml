# gapa-lightning config, format version 1
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: gapa_lightning.GAPACallback
    init_args:
      weights: null
      layers: null
      inducing_points: 4
      noise: learned
      joint: true
      stored_vectors: 8
      task: null
      unpack: null
      output: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: gapa_lightning.BackboneModule
  init_args:
    depth: 3
    width: 3
    activation: tanh
    learning_rate: 0.003
    weight_decay: 0.0
    schedule: cosine
    steps: 30
    weight_variance: null
    bias_variance: null
    class_loss: cross_entropy
data:
  class_path: gapa_lightning.datamodules.TableDataModule
  init_args:
    path: houses.csv
    target: price
    task: null
    ignore: null
    categorical: null
    numeric: null
    missing: null
    keep_extremes: false
    split: random
    seed: 0
    val_share: 0.2
    test_share: 0.2
    val_path: null
    test_path: null
    predict_path: null
    encoding: null
    separator: null
    decimal: null
    day_first: null
    sheet: null
    batch_size: 256
optimizer: null
lr_scheduler: null
ckpt_path: null
weights_only: null
