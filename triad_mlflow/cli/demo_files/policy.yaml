limits:
  mass_D: {max: 0.35}
  roc_auc: {min: 0.70}
  fragile_rate: {max: 0.30}
features:
  "*":
    psi: {max: 0.25}
    oov_rate: {max: 0.05}
segments:
  region:
    mass_D_gap: {max: 0.05}
