# Shared by build.sh and install.sh.
set -eu
repo=$(cd "$(dirname "$0")/../../.." && pwd)
module=github.com/quorate-go/quorate
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Speed of the result does not matter here, and these flags compile faster.
export GOWORK=off CGO_ENABLED=0 GOGC=400 GOFLAGS="-buildvcs=false -modcacherw -trimpath '-gcflags=all=-N -l -dwarf=false' -ldflags=-w"

# run_quietly runs a command, and shows its output only if it fails.
run_quietly() {
	"$@" >"$scratch/log" 2>&1 || { cat "$scratch/log" >&2; return 1; }
}

# enter_new_module makes an empty module outside the checkout, and enters it.
enter_new_module() {
	cd "$(mktemp -d "$scratch/consumer.XXXXXX")"
	run_quietly go mod init example.com/consumer
}
