# SCR with 2,000 samples on Split-CIFAR-100, from "Supervised Contrastive Replay", with its authors' review.
model:
  replay: BalancedReview
  backbone:
    class_path: ResNet18
    init_args: {width: 20}
  buffer:
    class_path: OnlineReservoir
    init_args: {capacity: 2000}
  retrieval:
    class_path: Uniform
    init_args: {samples: 100}
  objective: SupervisedContrastive
  readout: NearestMean
  learning: {epochs: 1, batch_size: 10, lr: 0.1, momentum: 0, weight_decay: 0, decay_at: []}
  review: {epochs: 1, batch_size: 100, lr: 0.01, momentum: 0, weight_decay: 0, decay_at: [], batch_norm: update}
  reestimate_batch_norm: false  # As published.
data:
  source: cifar100
  num_tasks: 10
  scenario: class
  standardize: none
  augment:
    - {class_path: RandomResizedCrop, init_args: {size: 32, scale: [0.2, 1.0]}}
    - RandomHorizontalFlip
    - class_path: RandomApply
      init_args:
        p: 0.8
        transforms:
          - class_path: ColorJitter
            init_args: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
    - {class_path: RandomGrayscale, init_args: {p: 0.2}}
