#!/usr/bin/env bash
# Three parties, each with only some of the digits, train one classifier on a host that sees no digit and no
# weight. Each home stands for a machine.
#
#   pip install . scikit-learn
#   examples/joint_training.sh
set -euo pipefail

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
parties=(alice bob carol)

as() {
  local who=$1
  shift
  echo "$who\$ grt $*" >&2
  GRT_HOME=$work/$who grt "$@"
}

python - <<'PYTHON'
import numpy as np
from sklearn.datasets import load_digits

x, y = load_digits(return_X_y=True)
x, test = x.reshape(-1, 8, 8) / 16, np.arange(len(y)) % 5 == 0
np.savez("test.npz", x=x[test], y=y[test])
for name, classes in {"alice": (0, 1, 2), "bob": (3, 4, 5), "carol": (6, 7, 8, 9)}.items():
    own = ~test & np.isin(y, classes)
    np.savez(f"{name}.npz", x=x[own], y=y[own])
PYTHON

# All trust the maker, for devices and for recorders. The host's recorder is one that the maker has certified.
as maker init --production
as host init --authority maker --recorder
for party in "${parties[@]}"; do
  as $party init --authority maker
  as $party party new $party >$party.party
done

as alice seal model zoo:digits --train --batch 32 -o model.sealed
for party in "${parties[@]}"; do
  as $party party add ./*.party >/dev/null
  as $party seal data $party.npz --model model.sealed -o $party.data
done
as host record model.sealed --chain 0 -o model.grt
as host job new --model model.sealed --recording model.grt --data alice.data --data bob.data --data carol.data \
  --epochs 10 --learning-rate 0.05 --show-loss --receiver bob -o job.json ${JOB_OPTIONS:-}

for party in "${parties[@]}"; do
  as $party job challenge job.json -o $party.challenge
done
as host job attest job.json --recording model.grt -o tee.report \
  --challenge alice.challenge --challenge bob.challenge --challenge carol.challenge
for party in "${parties[@]}"; do
  as $party job approve job.json --attestation tee.report --recording model.grt -o $party.approval --yes >/dev/null
done

# The parties can now go offline.
as host job run job.json --model model.sealed --data alice.data --data bob.data --data carol.data \
  --approval alice.approval --approval bob.approval --approval carol.approval \
  --checkpoint job.checkpoint -o trained.sealed
as bob job open job.json trained.sealed -o trained.onnx

# It is an ordinary ONNX model, which knows the digits that Bob never had.
GRT_HOME=$work/own python - <<'PYTHON'
import grt
import numpy as np

test = np.load("test.npz")
with grt.Session("trained.onnx") as session:
    found = [session.run(None, {"input": x.reshape(1, 1, 8, 8)})[0].argmax() for x in test["x"]]
print(f"accuracy on held-out digits: {np.mean(found == test['y']):.1%}")
PYTHON
