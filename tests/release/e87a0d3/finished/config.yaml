# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 64-true
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: -1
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
  enable_model_summary: false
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
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: cl_replay.training.Classifier
  init_args:
    replay:
      class_path: cl_replay.Concurrent
    buffer:
      class_path: cl_replay.replay.Reservoir
      init_args:
        capacity: 20
    backbone:
      class_path: support.TinyNet
      init_args:
        dropout: 0.1
        batch_norm: true
    objective:
      class_path: cl_replay.replay.DERPlusPlus
      init_args:
        alpha: 0.1
        beta: 0.5
        label_samples: null
    learning:
      epochs: 2
      batch_size: 100
      optimizer: SGD
      lr: 0.05
      momentum: 0.9
      weight_decay: 0.0001
      optimizer_args: {}
      keep_optimizer_state: true
      decay_at:
      - 1
      decay: 0.1
      scheduler: null
      scheduler_args: {}
      scheduler_interval: epoch
      mixing: union
      memory_share: 0.5
      batch_norm: update
      backbone_lr: null
    review:
      epochs: 2
      batch_size: 8
      optimizer: SGD
      lr: 0.001
      momentum: 0.9
      weight_decay: 0.001
      optimizer_args: {}
      keep_optimizer_state: false
      decay_at:
      - 12
      - 24
      decay: 0.1
      scheduler: null
      scheduler_args: {}
      scheduler_interval: epoch
      mixing: union
      memory_share: 0.5
      batch_norm: frozen
      backbone_lr: null
    freeze_backbone: false
    reestimate_batch_norm: false
    evaluate: task
    seed: null
    update:
      class_path: cl_replay.replay.WeightAverage
      init_args:
        decay: 0.99
    readout:
      class_path: cl_replay.replay.Head
    retrieval: null
    outputs: seen
    init: null
    evaluate_every: null
    head:
      class_path: cl_replay.models.Linear
    first_task: null
    metrics: null
data:
  class_path: cl_replay.data.TaskStream
  init_args:
    source: digits
    num_tasks: 2
    kind: split
    classes_per_task: 2
    class_order:
    - 0
    - 1
    - 2
    - 3
    scenario: class
    benchmark: null
    benchmark_args: null
    validation: 0.0
    augment: true
    image_size: null
    pad_to: null
    corruptions: null
    corrupt_test: true
    seed: null
    splits: null
    axes: null
    source_args: null
    fields: null
    standardize: null
    mean: null
    std: null
    blurry: 0.0
    lazy: null
    test_transform: null
    label: null
    text: null
    image: null
    features: null
    ignore: null
    categories: null
    id: null
    task_by: null
    task_period: null
    task_order: null
    date_format: null
    separator: null
    decimal: null
format: 1
keep_samples: true
keep_task_checkpoints: false
checkpoint_seconds: null
compile: false
wandb: false
wandb_args: {}
wandb_artifact: false
