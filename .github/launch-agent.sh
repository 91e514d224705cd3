#!/usr/bin/env bash
# Takes the real LaunchAgent through its life. For a disposable Mac only: it replaces the user's own.
set -euxo pipefail
[ "${GITHUB_ACTIONS:-}" = true ] && [ "$(uname)" = Darwin ] || exit 2

job="gui/$(id -u)/local.mtplxd"
socket="$HOME/Library/Application Support/mtplxd/mtplxd.sock"

call() { curl --silent --fail --max-time 60 --unix-socket "$socket" "$@"; }
is_inactive() { [ "$(mtplxd service status --json | jq .active)" = false ]; }

eventually() {
  for _ in $(seq 120); do
    "$@" && return
    sleep 1
  done
  return 1
}

answers() {
  eventually call http://localhost/health
  mtplxd service status
  call http://localhost/v1/chat/completions -H 'Content-Type: application/json' \
    -d '{"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 8}' |
    jq --exit-status '.usage.completion_tokens > 0'
}

mtplxd service install
answers

# launchd waits out the plist's ThrottleInterval from the last start, and then starts it again.
mtplxd service restart
launchctl kill SIGKILL "$job"
eventually is_inactive
answers

mtplxd service stop
is_inactive
mtplxd service start
answers

mtplxd service uninstall
[ ! -e "$HOME/Library/LaunchAgents/local.mtplxd.plist" ]
if launchctl print "$job"; then exit 1; fi
