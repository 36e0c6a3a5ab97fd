#!/usr/bin/env bash
# `ray start` with token authentication and no telemetry. Other options are passed to `ray start`.
#   cluster/start.sh                        one node, which listens on loopback only
#   cluster/start.sh --head                 a head that other machines can join
#   cluster/start.sh --address=HEAD:6379    a worker; it needs the head's ~/.ray/auth_token
set -euo pipefail
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

if [[ " $* " == *" --address"* ]]; then
  exec ray start "$@"
fi
if [[ " $* " != *" --head "* ]]; then
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # binds to loopback on Linux too
  set -- --head --node-ip-address=127.0.0.1 "$@"
fi
# Without this file, a head node queries every cloud provider's metadata service.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml
(umask 077 && ray get-auth-token --generate >/dev/null)
exec ray start --disable-usage-stats "$@"
