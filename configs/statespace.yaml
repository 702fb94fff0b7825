# A state-space model, trained on its free-run error. Pass --data.path FILE, and name your own
# columns and rows.
model:
  kind:
    class_path: torchsysid.StateSpace
    init_args: {order: 2, n_centers: 8}
data:
  inputs: [valve]
  outputs: [level]
  train: [0, 800]
  validation: [800, 1000]
  tests:
    test: [1000, null]
  window: 20
