# The example of the RBFN paper: y[k+1] from y[k] and u[k], started by an SVR with its C and ε.
# Add --model.rbfn.optimizer gd for its gradient descent instead of Levenberg-Marquardt.
model:
  lags: {y: 1, u: 1}
  rbfn:
    n_centers: 15
    C: 1.0
    epsilon: 0.2
    width: 1.25
    skip: false
    projection: false
    scale: false
data:
  example: true
