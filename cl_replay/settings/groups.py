"""The settings that forks, extensions, sweeps and saved configs treat in a special way."""

FORKS_MAY_CHANGE = (
    *("model.replay", "model.learning", "model.review", "model.reestimate_batch_norm"),
    *("model.readout.class_weight", "model.readout.strength"),
)
"""A fork or an extension may change these settings, and any that are nested in them."""
NEEDED_TO_PREDICT = ("data", "model.backbone", "model.head", "model.update", "model.model")
"""`test`, `predict` and `export` need the checkpoint's values of these."""
INHERITED_DATA = (
    *("validation", "augment", "image_size", "pad_to", "corrupt_test", "seed", "axes", "fields", "lazy"),
    *("test_transform", "label", "text", "image", "id", "task_by", "task_period", "features", "ignore"),
    *("categories", "date_format", "separator", "decimal", "holdout"),
)
"""These say how to treat samples, so an extension takes them from its run."""
RECORDED_FLAGS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")
"""The trainer's flags that results and checkpoints hold."""
DECISIVE_FLAGS = (
    *RECORDED_FLAGS,
    *("callbacks", "plugins", "devices", "num_nodes", "sync_batchnorm", "deterministic", "benchmark"),
)
"""A change to one of these trainer flags makes a sweep train a new run."""
UNSAVED = ("ckpt_path", "run_dir", "extend", "accept_changed_code", "config")
"""These say which run to carry on, so a saved config leaves them out."""
