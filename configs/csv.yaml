# A CSV file with named columns. Pass --data.path FILE, and name your own columns and rows.
model:
  lags: {y: 2, u: [0, 1, 2]}
  rbfn:
    n_centers: 12
data:
  inputs: [valve]
  outputs: [level]
  train: [0, 800]
  validation: [800, 1000]
  tests:
    test: [1000, null]
  window: 10
# Stop when the validation loss no longer falls, and keep the best epoch.
checkpoint:
  monitor: val_loss
trainer:
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val_loss, patience: 30}
