# IV4-LS-SVM, which is solved for and has no epochs. Pass --data.path FILE, and name your own
# columns and rows. Add --refine true to train it on its free-run error afterwards.
model:
  kind:
    class_path: torchsysid.IV4LSSVM
    init_args:
      lags: {y: 2, u: 2}
data:
  inputs: [valve]
  outputs: [level]
  train: [0, 1000]
  tests:
    test: [1000, null]
  window: 10
