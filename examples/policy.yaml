# A starter policy for `triad-mlflow evaluate --policy`. Set the limits for your own portfolio.
name: starter
# approvals: 1                      # approvals required for promotion
limits:
  roc_auc: {min: 0.70}
  # The mean predicted bad rate divided by the observed bad rate
  calibration_ratio: {min: 0.75, max: 1.33, warn: {min: 0.85, max: 1.15}}
  mass_D: {max: 0.40}               # fraction of the total contribution that the training data does not support
  fragile_rate: {max: 0.35}         # fraction of declines that retraining would reverse
  combination_rate: {max: 0.10}     # fraction of rows with a pair of values not seen together in training
  score_psi: {max: 0.25, warn: 0.10}
  slope_supported: {min: 0.60}      # calibration slope of the supported contributions, I + M
  labelled_rows: {min: 200}         # number of rows with an outcome

features:
  "*":                              # every feature; an entry for a named feature overrides it
    psi: {max: 0.25, warn: 0.10}
    oov_rate: {max: 0.05}
    missing_rate_change: {min: -0.10, max: 0.10}

# Limits by group require the segment column in the data:
# segments:
#   region:
#     reference: north              # by default, the group with the highest approval rate
#     impact_ratio: {min: 0.80}     # a group's approval rate divided by the reference group's
#     mass_D_gap: {max: 0.10}

# Limits on the comparison with the --baseline model:
# baseline:
#   roc_auc_change: {min: -0.01}
#   flipped_rate: {max: 0.10}
