# Copy to .github/workflows/. Validates one version, waits for an approval, and promotes it.
#
# Put `approvals: 1` in policy.yaml, and create the environment `model-sign-off` with required
# reviewers: GitHub holds the second job until one of them approves. Turn on "Prevent
# self-review" there, because the person who ran the gate cannot approve it.
name: Model gate
on:
  workflow_dispatch:
    inputs:
      version:
        description: The version number to validate. Aliases are not accepted, because they can move.
        required: true
        type: number
      baseline:
        description: The model to compare with. For a first model, use that model itself.
        default: models:/credit@champion

permissions:
  contents: read
  actions: read

concurrency: credit-promotion

env:
  MLFLOW_TRACKING_URI: ${{ secrets.MLFLOW_TRACKING_URI }}
  MODEL: models:/credit/${{ inputs.version }}
  BASELINE: ${{ inputs.baseline }}
  # The source from which pip installs triad_mlflow: a wheel, or git+https://...@TAG
  TRIAD_SOURCE: ${{ vars.TRIAD_SOURCE }}

defaults:
  run:
    shell: bash

jobs:
  gate:
    runs-on: ubuntu-latest
    outputs:
      run: ${{ steps.gate.outputs.run }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$TRIAD_SOURCE"
      - name: Evaluate
        id: gate
        run: |
          triad-mlflow evaluate "$MODEL" holdout.parquet --target bad --policy policy.yaml \
            --baseline "$BASELINE" --junit gate.xml --markdown gate.md --by "$GITHUB_ACTOR" | tee gate.log
          echo "run=$(sed -n 's/^Run: //p' gate.log)" >> "$GITHUB_OUTPUT"
      - name: Show the verdict
        if: always()
        run: if [ -f gate.md ]; then cat gate.md >> "$GITHUB_STEP_SUMMARY"; fi

  promote:
    needs: gate
    environment: model-sign-off
    runs-on: ubuntu-latest
    env:
      GATE_RUN: ${{ needs.gate.outputs.run }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$TRIAD_SOURCE"
      - name: Record the reviewer's approval
        run: |
          reviewer=$(gh api "repos/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID/approvals" \
            --jq 'map(select(.state == "approved"))[0].user.login // ""')
          triad-mlflow approve "$MODEL" --run "$GATE_RUN" --by "$reviewer" \
            --note "Approved in $GITHUB_REPOSITORY, workflow run $GITHUB_RUN_ID"
      - name: Promote
        run: triad-mlflow promote "$MODEL" champion --by "$GITHUB_ACTOR"
