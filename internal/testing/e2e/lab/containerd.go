package lab

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/quorate-go/quorate/internal/testing/testbin"
)

// CRISocket is the path of containerd's socket on every node.
const CRISocket = "/run/containerd/containerd.sock"

const containerdConfig = `version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "` + PauseImage + `"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/usr/lib/cni"]
`

// buildContainerd returns the paths of containerd's commands by name.
func buildContainerd(ctx context.Context) (map[string]string, error) {
	paths := map[string]string{}
	for _, command := range []string{"containerd", "containerd-shim-runc-v2", "ctr"} {
		path, err := testbin.Containerd(command).Build(ctx)
		if err != nil {
			return nil, err
		}
		paths[command] = path
	}
	return paths, nil
}

// linkContainerd installs containerd's commands in the node's /usr/local/bin,
// which precedes those of any distribution package in PATH.
func (n *Node) linkContainerd(ctx context.Context) error {
	paths, err := buildContainerd(ctx)
	if err != nil {
		return err
	}
	directory := filepath.Join(n.disk, "usr/local/bin")
	err = os.MkdirAll(directory, 0o755)
	for command, path := range paths {
		err = errors.Join(err, os.Symlink(path, filepath.Join(directory, command)))
	}
	return err
}
