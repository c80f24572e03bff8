// Package fencers installs Debian's fence agents, and runs OpenIPMI's BMC simulator on a power switch.
package fencers

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os/exec"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// installAgentsScript installs the agents on this machine, because they load their library from a fixed path.
// No service starts: ipmitool installs ipmievd as disabled, and only recommends openipmi.
// The lock serializes parallel tests, because a second apt-get fails instead of waiting. dpkg's status also detects an
// interrupted installation.
const installAgentsScript = `set -eu
exec 9</var/lib/dpkg
flock 9
[ "$(dpkg-query -W -f '${db:Status-Status} ' fence-agents ipmitool 2>/dev/null)" = "installed installed " ] && exit
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends fence-agents ipmitool`

// unpackSimulatorScript only unpacks OpenIPMI into $1, because its package has a service that loads kernel modules.
const unpackSimulatorScript = `set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$1"
cd "$work"
apt="apt-get -qq -o Debug::NoLocking=1 -o APT::Sandbox::User=root -o Dir::State::Lists=$work/lists -o Dir::Cache=$work"
$apt update
$apt download openipmi libopenipmi0 libpopt0
for deb in *.deb; do dpkg-deb -x "$deb" debian; done
cp -P debian/usr/bin/ipmi_sim debian/usr/lib/*/lib*.so.* "$1"`

// Install installs the agents and ipmitool if they are missing, which needs root. It returns a cached directory with
// ipmi_sim and its libraries.
func Install(ctx context.Context) (string, error) {
	if err := runScript(ctx, installAgentsScript); err != nil {
		return "", err
	}
	return testbin.Cached(fmt.Sprintf("ipmi-sim-%.6x", sha256.Sum256([]byte(unpackSimulatorScript))), func(outputPath string) error {
		return runScript(ctx, unpackSimulatorScript, outputPath)
	})
}

func runScript(ctx context.Context, script string, args ...string) error {
	if output, err := exec.CommandContext(ctx, "sh", append([]string{"-c", script, "sh"}, args...)...).CombinedOutput(); err != nil {
		return fmt.Errorf("installing the fence agents and OpenIPMI, which needs root and apt-get: %w\n%s", err, output)
	}
	return nil
}
