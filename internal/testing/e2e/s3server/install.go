package s3server

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os/exec"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// installScript copies the programs out of their packages, and installs nothing on the machine.
const installScript = `set -eu
work=$1.work
trap 'rm -rf "$work"' EXIT
rm -rf "$work"
mkdir -p "$work/lists/partial" "$1"
cd "$work"
micromamba create -q -y -p "$work/seaweedfs" --override-channels -c conda-forge seaweedfs=4.18
apt="apt-get -qq -o Debug::NoLocking=1 -o APT::Sandbox::User=root -o Dir::State::Lists=$work/lists -o Dir::Cache=$work"
$apt update
$apt download age zstd
for deb in *.deb; do dpkg-deb -x "$deb" debian; done
cp seaweedfs/bin/weed debian/usr/bin/age debian/usr/bin/age-keygen debian/usr/bin/zstd "$1"`

// Install returns a cached directory with SeaweedFS's weed, and with Debian's age, age-keygen and zstd, which read an
// archive independently of the library.
func Install(ctx context.Context) (string, error) {
	return testbin.Cached(fmt.Sprintf("s3server-%.6x", sha256.Sum256([]byte(installScript))), func(outputPath string) error {
		if output, err := exec.CommandContext(ctx, "sh", "-c", installScript, "sh", outputPath).CombinedOutput(); err != nil {
			return fmt.Errorf("installing SeaweedFS and age, which needs micromamba and apt-get: %w\n%s", err, output)
		}
		return nil
	})
}
