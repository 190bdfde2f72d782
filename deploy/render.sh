#!/usr/bin/env bash
# Prints a manifest of this directory, rendered from the chart.
# Usage: render.sh plait.yaml|uninstall.yaml [HELM FLAG...]
set -euo pipefail

flags=(--namespace kube-system --kube-version 1.34.0 "${@:2}")
if [[ $1 == uninstall.yaml ]]; then flags+=(--set uninstall=true --show-only templates/agent.yaml); fi
echo '# Rendered from deploy/chart by "make manifests".'
# Helm's versions differ in the empty lines that they leave.
helm template plait "$(dirname "$0")/chart" --no-hooks "${flags[@]}" | grep -v -e '^# Source: ' -e '^ *$'
