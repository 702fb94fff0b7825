# A CSV file with named columns: the Silverbox record of Wigren and J. Schoukens (ECC 2013), from
# nonlinearbenchmark.org. Pass --data.path SNLS80mV.csv.
model:
  lags: {y: 2, u: [0, 1, 2]}
  rbfn:
    n_centers: 12
data:
  inputs: [V1]
  outputs: [V2]
  dt: 0.0016384
  train: [40650, 105712]
  tests:
    multisine: [105712, 127400]
    arrow: [100, 40575]
    arrow-inside: [100, 32100]
  window: 50
