#!/usr/bin/env bash
# A private model answers a private prompt on a host that sees neither. Each home stands for a machine.
#
#   pip install '.[language]'
#   examples/sealed_chat.sh "Why is the sky blue?"
set -euo pipefail

prompt=${1:-What is the capital of France?}
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ -d "$model" ] && model=$(realpath "$model")
cd "$work"

as() {
  local who=$1
  shift
  echo "$who\$ grt $*" >&2
  GRT_HOME=$work/$who grt "$@"
}

# All trust the maker, for devices and for recorders. The host's recorder is one that the maker has certified.
as maker init --production
as host init --authority maker --recorder
for party in owner user; do
  as $party init --authority maker
  as $party party new $party >$party.party
done
as owner party add user.party
as user party add owner.party

as owner seal model "hf:$model" -o model.sealed
as host record model.sealed --chain 0 -o model.grt
as host job new --model model.sealed --recording model.grt --party user.party -o job.json ${JOB_OPTIONS:-}

for party in owner user; do
  as $party job challenge job.json -o $party.challenge
done
as host job attest job.json --recording model.grt --challenge owner.challenge --challenge user.challenge -o tee.report
for party in owner user; do
  as $party job approve job.json --attestation tee.report --recording model.grt -o $party.approval --yes >/dev/null
done

as user seal prompt job.json "$prompt" --tokenizer "$model" -o prompt.sealed
# Through a pipe, each token reaches the user as it is made.
as host job run job.json --model model.sealed --approval owner.approval --approval user.approval \
  --request prompt.sealed -o /dev/fd/3 3>&1 >/dev/null |
  as user job open job.json /dev/stdin --tokenizer "$model"
