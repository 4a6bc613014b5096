# The preset beside the papers' recipe, and beside the two controls that tell its method from its recipe.
seeds: [1, 2, 3, 4, 5]
set: {data.standardize: all}
variants:
  papers' hybrid: {config: cifar100-cpu, model.learning.epochs: 9, model.learning.decay_at: [6]}
  cifar100-task-il: {config: cifar100-task-il}
  concurrent, same recipe: &plain
    config: cifar100-task-il
    model.objective: CrossEntropy
    model.buffer: {class_path: PerClass, init_args: {samples: 30}}
  joint, same recipe: {<<: *plain, model.replay: Joint}
